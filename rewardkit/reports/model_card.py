"""The README of a trained model."""

import os

import yaml

from rewardkit.reports.summaries import SummaryRows, as_text

_POLICY = 'from transformers import pipeline\n\nwrite = pipeline("text-generation", "path/to/this/folder")'
_REWARD = 'import rewardkit as rk\n\nreward = rk.load("path/to/this/folder")\nreward(["A prompt"], ["A response"])'
_JUDGE = 'import rewardkit as rk\n\njudge = rk.load("path/to/this/folder")\nrk.check_judge(judge, "labelled.jsonl")'
_USE = {"policy": _POLICY, "judge": _JUDGE}


def model_card(title: str, base_model: str, kind: str, summary_rows: SummaryRows) -> str:
    header = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation" if kind in ("policy", "judge") else "text-classification",
        "tags": ["rewardkit"],
    }
    # The hub refuses a card whose base model is not one of its own ids.
    if base_model and not os.path.exists(base_model):
        header["base_model"] = base_model
    # Indented, so that no file name can act as Markdown.
    results = "\n".join(f"    {line}" for line in as_text(summary_rows).splitlines())
    return (
        f"---\n{yaml.safe_dump(header)}---\n\n# {title}\n\nMade with rewardkit.\n\n"
        f"{results}\n\n```python\n{_USE.get(kind, _REWARD)}\n```\n"
    )
