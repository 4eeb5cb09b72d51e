"""The commands that two tutorials give for Qwen3 run, on a tiny model with its template and a stand-in for vLLM."""

import re
import shlex
from pathlib import Path

import pytest
import real_templates
import tiny

from rewardkit.cli.main import main

TUTORIALS = Path(__file__).parents[2] / "docs/tutorials"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["reasoning", "agent"])
def test_the_command_for_a_real_job(name, stand_in_vllm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (TUTORIALS / f"{name}.md").read_text()
    for source, file in re.findall(r"```python\n(# (\w+\.py)\n.*?)```", page, re.DOTALL):
        Path(file).write_text(source)
    tiny.write_jsonl(Path("problems.jsonl"), [{"prompt": f"What is {n} + 1?", "reference": n + 1} for n in range(4)])
    real_templates.saved_model("qwen3", "Qwen/Qwen3-4B")
    [command] = re.findall(r"^align grpo --model Qwen/.*", page.replace("\\\n", " "), re.MULTILINE)

    with pytest.raises(SystemExit) as exit:
        main([*shlex.split(command), "--max-steps=2", "--batch-size=2", "--group-size=2", "--max-new-tokens=4"])

    assert exit.value.code == 0
    assert {row["step"] for row in tiny.read_jsonl(Path("runs/qwen3/rollouts.jsonl"))} == {1, 2}
