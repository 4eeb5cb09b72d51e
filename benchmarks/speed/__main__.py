"""rewardkit beside its peer: the same model, rows, precision and tokens in a step, on a CPU or on CUDA.

python benchmarks/speed WORKLOADS

WORKLOADS holds dialogue.jsonl, single_turn.jsonl and questions.jsonl. Rows are taken in file order and never cut.
Both sides stay loaded and take each step in turn, so a change in the machine's pace falls on both. The first step
warms up. The peer's micro-batch is found by a short search, which is kept in --cache. Run nothing else meanwhile.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean, median

import torch
from sides import JOBS, is_out_of_memory, reward_model, side
from turns import GROUP, NEW_TOKENS
from work import matrix_throughput, work

import rewardkit as rk

GIB = 1 << 30
#: The search goes on past a micro-batch that is slower than the best by less than this, as that may be noise.
CLEARLY_SLOWER = 1.1


def with_responses(file, args):
    """Each prompt with eight distinct sampled responses."""
    folder = args.cache / Path(args.model).name
    if not (rows := folder / "replies.jsonl").exists():
        prompts = [{"prompt": json.loads(line)["prompt"]} for line in file.read_text().splitlines()]
        sampling = {"group_size": GROUP + 2, "max_new_tokens": NEW_TOKENS, "precision": args.precision}
        rk.generate(model=args.model, data=prompts, output=folder / "sampled.jsonl", overwrite=True, **sampling)
        sampled = map(json.loads, (folder / "sampled.jsonl").read_text().splitlines())
        kept = [{"prompt": it["prompt"], "replies": list(dict.fromkeys(it["responses"]))[:GROUP]} for it in sampled]
        assert all(len(it["replies"]) == GROUP for it in kept)
        rows.write_text("".join(json.dumps(it) + "\n" for it in kept))
    return rows


def first_step(task):
    try:
        with side("peer", task) as step:
            return step()["seconds"]
    except ChildProcessError as error:
        if not is_out_of_memory(error):
            raise
        return float("inf")


def searched(name, task, args):
    """The seconds of the peer's first step at each micro-batch, until they clearly rise; and with its defaults."""
    file = args.cache / Path(args.model).name / f"{name}-{args.precision}-{args.lora_rank}.json"
    if not file.exists():
        found = {}
        for size in JOBS[name].sizes:
            found[size] = first_step(task | {"micro_batch": size})
            if found[size] > CLEARLY_SLOWER * min(found.values()):
                break
        file.write_text(json.dumps(found | {"defaults": first_step(task | {"micro_batch": None})}))
    return json.loads(file.read_text())


def measure(name, args, throughput):
    job = JOBS[name]
    data = args.workloads / JOBS[name].file
    task = {"kind": job.kind, "batch": job.batch, "model": args.model, "reward": reward_model(args.model, args.cache)}
    task |= {"precision": args.precision, "lora": args.lora_rank, "learning_rate": 1e-6}
    task["data"] = str(with_responses(data, args) if job.kind == "score" else data)
    search = {} if args.peer_micro_batch else searched(name, task, args)
    best = args.peer_micro_batch or int(min(search.keys() - {"defaults"}, key=search.get))
    if not args.steps:
        return print(name, search, flush=True)
    with side("ours", task) as our_step, side("peer", task | {"micro_batch": best}) as peer_step:
        _, *turns = [(our_step(), peer_step()) for _ in range(args.steps + 1)]
    (args.cache / Path(args.model).name / f"{name}-steps.json").write_text(json.dumps(turns))
    ours, theirs = zip(*turns, strict=True)
    ratios = [peer["seconds"] / own["seconds"] for own, peer in turns]
    counts = [work(task, step, figures.get("sampled", ())) for step, figures in enumerate(ours, 1)]
    tokens, operations = map(sum, zip(*counts, strict=True))
    seconds, peer_seconds = (fmean(it["seconds"] for it in steps) for steps in (ours, theirs))
    cells = [
        name,
        f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})",
        f"{seconds:.1f} / {peer_seconds:.1f}",
        f"{tokens / seconds / args.steps:.0f} / {tokens / peer_seconds / args.steps:.0f}",
        f"{ours[-1]['peak'] / GIB:.2f} / {theirs[-1]['peak'] / GIB:.2f}",
        f"{operations / seconds / args.steps / throughput:.0%}",
        ", ".join(f"{size}: {it:.1f}" for size, it in search.items()) or f"micro-batch {best}",
    ]
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    precision = "bf16" if torch.cuda.is_available() else "fp32"
    parser.add_argument("--precision", choices=["fp32", "bf16"], default=precision, help="bf16 on a GPU, else fp32")
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--steps", type=int, default=3, choices=range(8), help="timed steps; 0 for the search alone")
    parser.add_argument("--peer-micro-batch", type=int, help="in place of the search")
    parser.add_argument("--cache", type=Path, default=Path("runs/speed"))
    args = parser.parse_args()

    throughput = matrix_throughput(args.precision)
    print(f"{args.model} in {args.precision}. Large products reach {throughput / 1e9:.0f} GFLOP/s. Pairs: ours / peer.")
    print("| Job | Ratio | Seconds | Tokens a second | Peak GiB | Our share of that | The peer's first step |")
    print("|---" * 7 + "|", flush=True)
    for name in args.jobs:
        measure(name, args, throughput)


main()
