"""python alignment/glore.py --model MODEL --data train.jsonl --eval-data test.jsonl --reward math --output runs/glore

Inspired by GLoRe (arXiv 2402.10963), from its abstract and a reading note: no code of the authors' was read. The model
drafts solutions, and completes each from every step. A step is good if a completion that uses its result ends right,
or a later step is good. That trains a classifier of prefixes (OUTPUT/sorm), and the drafts an outcome model (orm).
Two refiners learn by SFT: `global` rewrites a wrong draft, and `local` goes on from before its marked step. On
--eval-data, the SORM marks a greedy draft, and the ORM picks among it and both rewrites (OUTPUT/answers.jsonl).
Our own: the prompts; a step is a line, whose result is its last number; if none is under 0.5, the lowest is marked.
The reward must be 0 or 1, and the model must not reason apart. The same command goes on where it stopped.
"""

import argparse
import json
import random
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import rewardkit as rk
from rewardkit.extend import fill_prompt, run_stage

Record = dict[str, Any]
GLOBAL = "{prompt}\n\nThis draft may be wrong.\n<draft>\n{response}\n</draft>\nSolve the problem correctly."
LOCAL = "{prompt}\n\nThis draft goes wrong at [BAD].\n<draft>\n{response}\n</draft>\nMend it from there."
SEPARATOR = r"\n\s*"
NUMBER = re.compile(r"\d+(?:[.,]\d+)*")


def sample(name: str, model: Any, data: Any, flags: argparse.Namespace, **settings: Any) -> list[Record]:
    """Each row, with its `drafts`, and those that are finished and pass as `right`. One with no score is left out."""
    settings = {"model": model, "data": data, "reward": flags.reward} | flags.sampling | settings
    file = run_stage(rk.generate, flags.output / f"{name}.jsonl", **settings)
    rows = [json.loads(line) for line in file.read_bytes().splitlines()]
    for row in rows:
        drawn = list(zip(row.pop("responses"), row.pop("scores"), row.pop("finished"), strict=True))
        if any(score not in (0, 1, None) or not isinstance(text, str) for text, score, _ in drawn):
            raise rk.InputError(f"{file}: GLoRe needs a reward of 0 or 1, and responses with no reasoning set apart.")
        row["drafts"] = [
            text for text, score, finished in drawn if text.strip() and (score is not None or not finished)
        ]
        row["right"] = [text for text, score, finished in drawn if score and finished]
    return rows


def prefixes(draft: str) -> list[str]:
    """The text before each step."""
    cuts = (cut for cut in re.finditer(SEPARATOR, draft) if draft[: cut.start()].strip() and draft[cut.end() :].strip())
    return ["", *(draft[: cut.end()] for cut in cuts)]


def step_labels(draft: str, right: dict[str, list[str]]) -> list[int]:
    """`right` has the right solutions that went on from each prefix."""
    labels = []
    for earlier, prefix in pairwise(prefixes(draft)):
        result = set(NUMBER.findall(prefix[len(earlier) :])[-1:])
        labels.append(any(result <= set(NUMBER.findall(text[len(prefix) :])) for text in right.get(prefix, ())))
    return [int(draft in right[""] or any(labels[n:])) for n in range(len(labels) + 1)]


def balance(rows: list[Record], rng: random.Random) -> None:
    """At each depth, the commoner class loses labels until it is as rare as the other."""
    for depth in range(max((len(row["step_values"]) for row in rows), default=0)):
        values = [row["step_values"] for row in rows if len(row["step_values"]) > depth]
        rare, common = sorted(([own for own in values if own[depth] == label] for label in (0, 1)), key=len)
        for own in rng.sample(common, len(common) - len(rare)):
            own[depth] = None


def refining(row: Record, draft: str, prefix: str | None) -> Record:
    """The row as a refiner's prompt. The local one gets `prefix`, the text before the bad step, and goes on from it."""
    template, shown = (GLOBAL, draft) if prefix is None else (LOCAL, f"{prefix}[BAD] {draft[len(prefix) :]}")
    *earlier, last = [{"content": row["prompt"]}] if isinstance(row["prompt"], str) else row["prompt"]
    text = fill_prompt(template, prompt=last["content"], response=shown)
    return row | {"prompt": [*earlier, last | {"content": text}] if "role" in last else text, "response_prefix": prefix}


def training_data(flags: argparse.Namespace) -> dict[str, list[Record]]:
    rows = sample("drafts", flags.model, flags.data, flags, group_size=flags.drafts)
    right = [{"": row.pop("right")} for row in rows]
    drafts = [(n, text) for n, row in enumerate(rows) for text in row.pop("drafts")]
    # Every step of a right draft is good, so only wrong drafts are completed.
    starts = {(n, prefix) for n, text in drafts if text not in right[n][""] for prefix in prefixes(text)[1:]}
    asked = [rows[n] | {"response_prefix": prefix, "row_number": n} for n, prefix in sorted(starts)]
    for row in sample("completions", flags.model, asked, flags, group_size=flags.completions) if asked else ():
        right[row["row_number"]][row["response_prefix"]] = row["right"]
    data: dict[str, list[Record]] = {"orm": [], "sorm": [], "global": [], "local": []}
    for n, text in drafts:
        labels = step_labels(text, right[n])
        steps = [longer[len(prefix) :] for prefix, longer in pairwise([*prefixes(text), text])]
        data["orm"].append(rows[n] | {"completions": steps, "step_values": labels[-1:] * len(labels)})
        data["sorm"].append(rows[n] | {"completions": steps, "step_values": labels})
        for name, prefix in () if labels[-1] else (("global", None), ("local", prefixes(text)[labels.index(0)])):
            targets = right[n].get(prefix or "", [])[:1]
            data[name] += [refining(rows[n], text, prefix) | {"response": target} for target in targets]
    balance(data["sorm"], random.Random(0))
    return data


def refine(flags: argparse.Namespace, sorm: rk.Reward, orm: rk.Reward) -> Iterator[Record]:
    rows = [row for row in sample("eval-draft", flags.model, flags.eval_data, flags, temperature=0) if row["drafts"]]
    found = [{"drafts": row.pop("drafts"), "right": row.pop("right")} for row in rows]
    drafts = [rk.Sample(row["prompt"], own["drafts"][0]) for row, own in zip(rows, found, strict=True)]
    asked: dict[str, list[Record]] = {"global": [], "local": []}
    for n, (draft, score) in enumerate(zip(drafts, sorm.score(drafts), strict=True)):
        bad = min(score.spans, key=lambda span: max(span.reward, 0.5), default=rk.Span(0, 0, 0))
        for name, prefix in (("global", None), ("local", draft.response_text[: bad.start])):
            asked[name].append(refining(rows[n] | {"row_number": n}, draft.response_text, prefix))
    for name, prompts in asked.items():
        for row in sample(f"eval-{name}", flags.output / name, prompts, flags, temperature=0):
            found[row["row_number"]] = {key: texts + row[key] for key, texts in found[row["row_number"]].items()}
    for row, own in zip(rows, found, strict=True):
        values = [score.value or 0 for score in orm.score([rk.Sample(row["prompt"], text) for text in own["drafts"]])]
        best = own["drafts"][values.index(max(values))]
        yield row | {"response": best, "label": best in own["right"], "draft_right": own["drafts"][0] in own["right"]}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="The policy that drafts. All four models start from it.")
    parser.add_argument("--data", required=True, help="Problems to train on, with what the reward needs.")
    parser.add_argument("--eval-data", required=True, help="Other problems, to draft and refine.")
    parser.add_argument("--reward", required=True, help="A verifier that gives 0 or 1, such as math.")
    parser.add_argument("--output", required=True, type=Path, help="The folder for every stage.")
    parser.add_argument("--drafts", type=int, default=8, help="Drafts of each problem (8).")
    parser.add_argument("--completions", type=int, default=8, help="K, the completions from each step (8).")
    for name, command in (("sampling", "generate"), ("value", "train-rm --kind value"), ("sft", "align sft")):
        parser.add_argument(f"--{name}", type=json.loads, default={}, help=f"Settings of `{command}`, as JSON.")
    if (flags := parser.parse_args(arguments)).sampling.keys() & {"base_url", "columns", "top_p", "top_k"}:
        parser.error("--sampling also serves the greedy refiners, so it takes no base_url, columns, top_p or top_k")
    value = {"command": rk.train_rm, "kind": "value", "separator": SEPARATOR} | flags.value
    template = {name: setting for name, setting in flags.sampling.items() if name.startswith("chat_template")}
    sft = {"command": rk.align, "algorithm": "sft"} | template | flags.sft
    for name, rows in training_data(flags).items():
        run_stage(
            output=flags.output / name, **{"model": flags.model, "data": rows} | (value if "orm" in name else sft)
        )
    answers = list(refine(flags, rk.load(flags.output / "sorm"), rk.load(flags.output / "orm")))
    (flags.output / "answers.jsonl").write_text("".join(json.dumps(row) + "\n" for row in answers))
    before, after = (sum(row[name] for row in answers) for name in ("draft_right", "label"))
    print(f"Of {len(answers):,} problems, the draft solves {before:,}, and the ORM's pick {after:,}.")


if __name__ == "__main__":
    try:
        main()
    except rk.RewardkitError as error:
        sys.exit(f"error: {error}")
