"""A regression model against length alone, on people's quality ratings of oasst1's assistant messages.

python benchmarks/regression.py en-validation.jsonl.gz runs/regression

The conversation trees are dealt into three folds. Each fold is scored by a model that was trained on the other two,
with default learning settings, and the scores are pooled. A message's prompt is the one that it answers.
Folds that are already scored are not trained again.
"""

import argparse
import gzip
import json
from pathlib import Path

import rewardkit as rk

FOLDS = 3


def rated_rows(file):
    """Each assistant message that has a `quality`: the mean of its raters' votes, from 0 to 1."""
    messages = {it["message_id"]: it for it in map(json.loads, gzip.decompress(file.read_bytes()).splitlines())}
    trees = sorted({message["message_tree_id"] for message in messages.values()})
    for message in messages.values():
        labels = message["labels"] or {"name": [], "value": []}
        quality = dict(zip(labels["name"], labels["value"], strict=True)).get("quality")
        if message["role"] == "assistant" and quality is not None and message["parent_id"] in messages:
            yield {
                "prompt": messages[message["parent_id"]]["text"],
                "response": message["text"],
                "rating": quality,
                "fold": trees.index(message["message_tree_id"]) % FOLDS,
            }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    rows = list(rated_rows(options.data))
    scored = [options.output / f"scores-{fold}.jsonl" for fold in range(FOLDS)]
    for fold, file in enumerate(scored):
        if file.exists():
            continue
        test = [row for row in rows if row["fold"] == fold]
        # A follow-up such as "Thank you" can stand in several trees.
        test_prompts = {row["prompt"].strip().lower() for row in test}
        train = [row for row in rows if row["prompt"].strip().lower() not in test_prompts]
        folder = options.output / f"fold-{fold}"
        if not (folder / "rewardkit.json").exists():
            rk.train_rm(
                kind="regression", model=options.model, data=train, output=folder, eval_fraction=0, max_length=256
            )
        print(rk.score(folder, test, file))
    print(rk.evaluate(recorded=scored, name="regression", output=options.output / "pooled", overwrite=True))


if __name__ == "__main__":
    main()
