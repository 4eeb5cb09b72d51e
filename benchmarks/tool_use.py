"""Reward models on tool use, from a model whose own chat template has no tools.

python benchmarks/tool_use.py when2call when2call_test_llm_judge.jsonl.gz runs/when2call
python benchmarks/tool_use.py tau-bench gpt-4o-airline.json.gz runs/tau-bench
"""

import argparse
import gzip
import json
import re
from itertools import accumulate, groupby
from pathlib import Path

import transformers

import rewardkit as rk
from rewardkit.core.storage.files import read_json_lines

TOOLS = {"chat_template_file": "tools"}
#: About one prompt in twenty loses the start of its tool definitions to this.
WHEN2CALL_MAX_LENGTH = 2048
EPISODES_OF_EACH_OUTCOME = 2
#: A call as the `tools` template writes it. JSON holds no raw newline.
WRITTEN_CALL = re.compile(r"<tool_call>\n(.*)\n</tool_call>")


def previewed(rows, model, **settings):
    """For each row, the items of its responses."""
    items = rk.preview_data(rows, model=model, view="reward", **settings).items
    return [list(own) for _, own in groupby(items, key=lambda item: item["row"])]


def tree_tokens(items, tokenizer):
    """A row's prompt is computed once for all its responses."""
    prompt = len(tokenizer.encode(items[0]["text"].rpartition("assistant\n")[0]))
    return prompt + sum(item["tokens"] - prompt for item in items)


def shortest_rows(rows, model, budget):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    sizes = [tree_tokens(items, tokenizer) for items in previewed(rows, model, **TOOLS)]
    totals = [total for total in accumulate(sorted(sizes)) if total <= budget]
    order = sorted(range(len(rows)), key=sizes.__getitem__)
    return [rows[place] for place in order[: len(totals)]], totals[-1]


def when2call(options):
    """Trains on the shortest rows of two thirds of the prompts, and evaluates on all rows of the other third."""
    folder = Path(options.output)
    rk.split_data(options.data, folder / "data", test_fraction=1 / 3, seed=options.seed, overwrite=True)
    train, test = (read_json_lines(folder / f"data/{part}.jsonl") for part in ("train", "test"))
    train, tokens = shortest_rows(train, options.model, options.tokens)
    reading = {"max_length": WHEN2CALL_MAX_LENGTH, **TOOLS}
    truncated = 0
    for row, items in zip(train + test, previewed(train + test, options.model, **reading), strict=True):
        truncated += items[0]["truncated"]
        # The question follows the tools, and no response is near half the limit.
        assert all(row["prompt"] in item["text"] for item in items), row["prompt"]

    # The run's own evaluations would read the held-out rows twice, so it gets only a few. Nothing is chosen by them.
    few = {"eval_data": test, "max_eval_rows": 2}
    training = {"whole_rankings": True, "batch_size": 4, "save_every": 10, "seed": options.seed}
    run = rk.train_rm(model=options.model, data=train, output=folder / "reward", **training, **few, **reading)
    found = rk.evaluate(run, test, folder / "evaluation")
    low, high = found.interval
    longer = found.baselines["longer"]
    print(f"Trained on {len(train)} rows ({tokens:,} tokens, {run.steps} steps); {len(test)} rows held out")
    print(f"{truncated} rows lose the start of their tool definitions")
    print(f"Held-out pairwise accuracy {found.score:.1%} (95% interval {low:.1%} to {high:.1%}) on {found.pairs} pairs")
    print(f"Chance 50.0%; longer response {longer:.1%}; shorter response {1 - longer:.1%}")
    print("The direct answer is never the right one, so rejecting it and guessing among the others gives 66.7%")


def logged_calls(episode):
    functions = (call["function"] for message in episode["traj"] for call in message.get("tool_calls") or ())
    return [{"name": function["name"], "arguments": json.loads(function["arguments"])} for function in functions]


def report_visible_calls(episodes, items, setting):
    """Calls are parsed back out of the text that the model reads, and compared in order with the log's."""
    total = visible = complete = 0
    for episode, [item] in zip(episodes, items, strict=True):
        logged = logged_calls(episode)
        shown = [json.loads(call) for call in WRITTEN_CALL.findall(item["text"])]
        assert shown == (logged[: len(shown)] if item["truncated"] else logged), item["row"]
        total += len(logged)
        visible += len(shown)
        complete += shown == logged
    truncated = sum(item["truncated"] for [item] in items)
    print(
        f"{setting}: {visible:,} of {total:,} calls are visible with their names and arguments, "
        f"and all of them in {complete} of {len(episodes)} episodes; {truncated} episodes are truncated"
    )


def with_longer_context(model, folder, tokens):
    """The model's config and tokenizer, which are all that a preview reads."""
    transformers.AutoConfig.from_pretrained(model, max_position_embeddings=tokens).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def tau_bench(options):
    folder = Path(options.output)
    episodes = json.loads(gzip.decompress(Path(options.data).read_bytes()))
    items = previewed(options.data, options.model, **TOOLS)
    report_visible_calls(episodes, items, "At the default max_length")
    longer = with_longer_context(options.model, folder / "longer-context", 16384)
    report_visible_calls(episodes, previewed(options.data, longer, max_length=16384, **TOOLS), "At 16,384 tokens")

    by_length = [episodes[place] for place in sorted(range(len(items)), key=lambda place: items[place][0]["tokens"])]
    few = []
    for reward in (0, 1):
        calling = [episode for episode in by_length if episode["reward"] == reward and logged_calls(episode)]
        few += calling[:EPISODES_OF_EACH_OUTCOME]
    run = rk.train_rm(
        model=options.model, data=few, output=folder / "reward", max_steps=1, batch_size=len(few), **TOOLS
    )
    print(run)
    # From here on, the template is the one that the run stored.
    scored = rk.score(run, few)
    print(scored)
    for episode in scored.items:
        print(f"task {episode['task_id']}, reward {episode['reward']:g}: score {episode['score']:.3f}")
    report_visible_calls(few, previewed(few, run), "The trained model")
    print(rk.preview_data(few, model=run, rows=1))


if __name__ == "__main__":
    jobs = {"when2call": when2call, "tau-bench": tau_bench}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("data")
    parser.add_argument("output")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=100_000, help="The most that when2call trains on.")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    jobs[arguments.job](arguments)
