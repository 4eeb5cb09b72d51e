"""Kill commands with SIGKILL at random moments, give each again, and compare the result with an undisturbed one.

    python benchmarks/kills.py runs/kills               # fifty kills
    python benchmarks/kills.py runs/kills --only 0 25   # in pieces; the count is of all that are done

A kill is aimed at a random point of a random visit to one phase, or short phases would hardly ever be hit. The phase
that is reported is the one in which it landed. Commands are forked from a process that has done only the imports.
"""

import argparse
import gc
import importlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import time
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

import judge_server
import tiny

from rewardkit.cli.main import main as command_line

FORK = multiprocessing.get_context("fork")
CONCURRENCY = 4
#: A function, the phase that it begins, and the phase that follows it.
MARKS = [
    ("engine.training.loop", "Loop.run", "steps", "final save"),
    ("engine.training.checkpoints", "save", "checkpoint", "steps"),
    ("judges.calls.client", "JudgeClient.ask", "judging", "journal"),
    ("commands.evaluate.evaluate", "_write", "final save", "final save"),
]
SLOW_TO_IMPORT = (
    *("rewardkit.alignment.online.ppo", "rewardkit.alignment.offline.trainer", "rewardkit.alignment.online.trainer"),
    *(
        "rewardkit.reward_models.bradley_terry",
        "rewardkit.generation.hosted.chat",
        "rewardkit.commands.evaluate.evaluation_report",
    ),
    *("transformers.models.llama.modeling_llama", "matplotlib.figure", "matplotlib.backends.backend_svg"),
    *("openai.resources.chat", "scipy.stats"),
)
#: What tells how long a command took, or how much of its work it found done.
OF_THE_ATTEMPT = {"seconds", "resumed", "usage"}


def commands(folder, url):
    model = tiny.Models(folder / "models").get()
    pairs, unseen, judged = (
        tiny.write_jsonl(folder / f"{name}.jsonl", tiny.pairs(count, seed))
        for seed, (name, count) in enumerate([("pairs", 40), ("unseen", 8), ("judged", 150)])
    )
    training = [f"--model={model}", f"--data={pairs}", f"--eval-data={unseen}", "--batch-size=6", "--max-steps=10"]
    training += ["--save-every=3", "--eval-every=2", "--learning-rate=0.003"]
    online = ["--reward=tiny:vowels", "--max-new-tokens=4", "--critic=policy", "--kl-target=0.1"]
    judge = {"type": "judge", "mode": "pairwise", "model": "m", "base_url": f"{url}/v1", "concurrency": CONCURRENCY}
    return {
        "reward": ["train-rm", *training],
        "dpo": ["align", "dpo", *training, "--report-samples=1"],
        "ppo": ["align", "ppo", *training, "--report-samples=1", *online],
        "eval": ["eval", f"--reward={json.dumps(judge)}", f"--data={judged}"],
    }


def serve_judge(tell, calls):
    def answer(prompt):
        with calls.get_lock():
            calls.value += 1
        time.sleep(0.004)
        return judge_server.by_quality(len)(prompt)

    with judge_server.running(answer) as server:
        tell.send(server.url)
        signal.pause()


def marked(function, tell, during, after):
    def call(*arguments, **options):
        tell.send((during, time.monotonic()))
        result = function(*arguments, **options)
        tell.send((after, time.monotonic()))
        return result

    return call


def carry_out(arguments, tell, log):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    for module, name, during, after in MARKS:
        owner = importlib.import_module(f"rewardkit.{module}")
        (*classes, name) = name.split(".")
        owner = getattr(owner, classes[0]) if classes else owner
        setattr(owner, name, marked(getattr(owner, name), tell, during, after))
    tell.send(("start-up", time.monotonic()))
    try:
        command_line(arguments)
    finally:
        tell.send(("done", time.monotonic()))


def attempt(arguments, output, aim=None):
    """Returns the exit status, what was printed, and each phase with its start. `aim` is a visit and a delay."""
    (member_scores, tell) = FORK.Pipe(duplex=False)
    log = output.with_suffix(".log")
    visits = []
    log.unlink(missing_ok=True)
    child = FORK.Process(target=carry_out, args=([*arguments, f"--output={output}"], tell, log))
    child.start()
    tell.close()
    while True:
        try:
            visits.append(member_scores.recv())
        except EOFError:
            break
        if aim and len(visits) == aim[0] + 1:
            time.sleep(max(0, visits[-1][1] + aim[1] - time.monotonic()))
            child.kill()
    child.join()
    return child.exitcode, log.read_text(), visits


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items() if key not in OF_THE_ATTEMPT}
    return list(map(comparable, value)) if isinstance(value, list) else value


def contents(folder):
    """Every file. Those that tell of times or of the run's id are known by name alone, and weights by every byte."""
    files = {}
    for file in filter(Path.is_file, folder.rglob("*")):
        if file.suffix == ".jsonl":
            content = comparable(tiny.read_jsonl(file))
        elif file.suffix == ".json":
            content = comparable(json.loads(file.read_bytes()))
        else:
            content = None if file.suffix in (".html", ".md", ".yaml", ".files") else file.read_bytes()
        files[str(file.relative_to(folder))] = content
    return files


def trial(number, arguments, output, undisturbed, calls):
    rng = random.Random(number)
    (expected, visits, needed) = undisturbed
    phases = list(dict.fromkeys(phase for phase, _ in visits[:-1]))
    phase = phases[number // 4 % len(phases)]
    landed = "done"
    while landed == "done":  # a kill that came too late is drawn again
        shutil.rmtree(output, ignore_errors=True)
        calls.value = 0
        visit = rng.choice([n for n, (name, _) in enumerate(visits) if name == phase])
        delay = rng.uniform(0, visits[visit + 1][1] - visits[visit][1])
        status, stderr, seen = attempt(arguments, output, (visit, delay))
        assert status in (0, -signal.SIGKILL), stderr
        landed = seen[-1][0]
    looked_finished = (output / ("summary.json" if arguments[0] == "eval" else "rewardkit.json")).exists()
    status, stderr, _ = attempt(arguments, output)
    files = contents(output)
    if looked_finished:  # then it must be whole, though it may not have cleared up
        files = {name: files[name] for name in files.keys() & expected.keys()}
    differing = sorted(name for name in files | expected if files.get(name, ...) != expected.get(name, ...))
    return {
        **{"phase": landed, "finished_already": looked_finished, "differing": differing},
        **{"same": not differing and status == (2 if looked_finished else 0), "paid_twice": calls.value - needed},
        "said": stderr[-300:] if status else "",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", type=int, nargs=2, default=(0, 50), metavar=("FROM", "BELOW"))
    options = parser.parse_args()
    (folder := options.folder.absolute()).mkdir(parents=True, exist_ok=True)
    (member_scores, tell) = FORK.Pipe(duplex=False)
    calls = FORK.Value("i", 0)
    FORK.Process(target=serve_judge, args=(tell, calls), daemon=True).start()
    for module in SLOW_TO_IMPORT:
        importlib.import_module(module)
    jobs = commands(folder, member_scores.recv())
    wholes = {}
    output = folder / "output"
    gc.freeze()  # or each child would copy all of the parent's memory as it collects
    for job, arguments in jobs.items():
        shutil.rmtree(output, ignore_errors=True)
        calls.value = 0
        status, stderr, visits = attempt(arguments, output)
        assert status == 0, stderr
        wholes[job] = contents(output), visits, calls.value
    for number in range(*options.only):
        job = list(jobs)[number % 4]
        result = {"kill": number, "job": job} | trial(number, jobs[job], output, wholes[job], calls)
        (folder / f"kill-{number}.json").write_text(json.dumps(result))
        print(json.dumps(result), flush=True)

    results = [json.loads(file.read_text()) for file in folder.glob("kill-*.json")]
    print(f"\n{sum(result['same'] for result in results)} of {len(results)} kills end in the undisturbed result")
    print(f"{sum(result['finished_already'] for result in results)} came once the output was whole")
    for job in jobs:
        print(f"{job}: {dict(Counter(result['phase'] for result in results if result['job'] == job))}")
    twice = [result["paid_twice"] for result in results if result["job"] == "eval"]
    print(
        f"judge calls made twice: {sum(twice)} of {len(twice)} x {wholes['eval'][2]}, and at most "
        f"{max(twice, default=0)} for one kill, with {CONCURRENCY} under way at a time"
    )


if __name__ == "__main__":
    main()
