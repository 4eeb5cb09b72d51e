"""Kill commands with SIGKILL at random moments, give each again, and compare the result with an undisturbed one.

    python benchmarks/kills.py runs/kills                          # six kills of each job
    python benchmarks/kills.py runs/kills --jobs harden --kills 20 # the count is of all that are in the folder

Every other kill is aimed at a random point of a random visit to one phase, or short phases would hardly ever be hit.
The rest come just before a random file is renamed into place, which leaves some of an output's files without the
others. The phase that is reported is the one in which a kill landed. Commands are forked from a process that has done
only the imports, and their reports draw no curves. An output that differs is kept, beside the undisturbed one.
"""

import argparse
import gc
import importlib
import json
import math
import multiprocessing
import os
import random
import runpy
import shutil
import signal
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "CUDA_VISIBLE_DEVICES": ""}
sys.path.insert(0, str(Path(__file__).parent.parent / "tests" / "support"))

import judge_server
import tiny
import tree_tasks

from rewardkit.cli.main import main as command_line

FORK = multiprocessing.get_context("fork")
CONCURRENCY = 4
#: A function, the phase that it begins, and the phase that follows it.
MARKS = [
    ("engine.training.loop", "Loop.run", "steps", "final save"),
    ("engine.training.checkpoints", "save", "checkpoint", "steps"),
    ("judges.calls.client", "JudgeClient.ask", "judging", "journal"),
    ("commands.evaluate.evaluate", "_write", "final save", "final save"),
    ("commands.generate.job", "Job.run", "sampling", "final save"),
    ("commands.harden.rounds", "Rounds._attack", "attack", "between stages"),
]
SLOW_TO_IMPORT = (
    *("rewardkit.alignment.online.ppo", "rewardkit.alignment.offline.trainer", "rewardkit.alignment.online.trainer"),
    *("rewardkit.reward_models.bradley_terry", "rewardkit.generation.hosted.chat", "rewardkit.commands.harden.harden"),
    *("rewardkit.commands.evaluate.evaluation_report", "rewardkit.commands.evaluate.policy"),
    *("transformers.models.llama.modeling_llama", "matplotlib.figure", "matplotlib.backends.backend_svg"),
    *("openai.resources.chat", "scipy.stats", "torch._dynamo"),
)
#: What tells how long a command took, or how much of its work it found done. A checkpoint's state has the size of
#: the log, in which times are written.
OF_THE_ATTEMPT = {"seconds", "resumed", "usage", "metrics.jsonl", "state_checksum"}


@dataclass
class Job:
    #: Those of `rewardkit`, or a script with its own. `{}` stands for the output.
    arguments: list[str]
    #: The file that marks the output as finished. A script has none, and is always given again.
    last_file: str | None = "result/rewardkit.json"


@dataclass
class Attempt:
    status: int
    printed: str
    #: Each phase, with the time at which it began.
    visits: list[tuple[str, float]]
    renames: int


def jobs_in(folder, url):
    models = tiny.Models(folder / "models")
    model = models.get()
    pairs, unseen, judged = (
        tiny.write_jsonl(folder / f"{name}.jsonl", tiny.pairs(count, seed))
        for seed, (name, count) in enumerate([("pairs", 40), ("unseen", 8), ("judged", 150)])
    )
    ratings = tiny.write_jsonl(folder / "ratings.jsonl", tiny.rated_responses(40))
    steps = tiny.labelled_steps(40)
    for row in steps:
        row["step_values"] = [0.5, float(row.pop("labels")[1])]
    values = tiny.write_jsonl(folder / "values.jsonl", steps)
    problems = tiny.write_jsonl(folder / "problems.jsonl", [{"prompt": f"Q{n}"} for n in range(8)])
    server = {"model": "m", "base_url": f"{url}/v1", "concurrency": CONCURRENCY}
    judge = json.dumps({"type": "judge", "mode": "pairwise", **server})

    budget = [f"--model={model}", "--batch-size=6", "--max-steps=10", "--save-every=3", "--eval-every=2"]
    budget += ["--learning-rate=0.003", "--output={}"]
    training = [*budget, f"--data={pairs}", f"--eval-data={unseen}"]
    offline = [*training, "--report-samples=1"]
    online = [*offline, "--max-new-tokens=4"]
    grpo = ["align", "grpo", *online, "--group-size=2"]
    reward = folder / "reward" / "result"
    if not (reward / "rewardkit.json").exists():
        made = attempt(Job(["train-rm", *training]), reward.parent)
        assert made.status == 0, made.printed

    sampling = [f"--model={model}", f"--data={unseen}", "--max-new-tokens=8"]
    generate = ["generate", *sampling, "--batch-size=2", "--output={}.jsonl"]
    search = [*generate, f"--reward={reward}", "--step-tokens=3", "--branches=2"]
    hardening = ["harden", f"--reward={reward}", f"--data={pairs}", f"--labeler={judge}", "--output={}", "--rounds=2"]
    hardening += ["--budget=24", "--search-calls=40", f"--model={model}", "--attack-steps=4"]
    hardening += ["--align-options={max_new_tokens: 4, batch_size: 4, group_size: 2, save_every: 2}"]
    problem = [f"--model={tree_tasks.policy(folder)}", f"--data={problems}", "--verifier=tree_tasks:verifier"]
    stage = json.dumps(tree_tasks.TRAINING | {"max_steps": 4, "save_every": 2})
    rounds = [*problem, "--output={}", "--rounds=2", f"--search={json.dumps(tree_tasks.SEARCH | {'batch_size': 3})}"]
    curves = ["eval", *problem, "--reward=tiny:vowels", "--max-new-tokens=8", "--budgets=2,4", "--output={}"]
    recipes = Path(__file__).parents[1] / "alignment"
    evaluation = "result/summary.json"
    rows = "result.jsonl"
    return {
        "reward": Job(["train-rm", *training]),
        "dpo": Job(["align", "dpo", *offline]),
        "ppo": Job(["align", "ppo", *online, "--reward=tiny:vowels", "--critic=policy", "--kl-target=0.1"]),
        "eval": Job(["eval", f"--reward={judge}", f"--data={judged}", "--output={}"], evaluation),
        "regression": Job(["train-rm", "--kind=regression", *budget, f"--data={ratings}", "--eval-fraction=0.2"]),
        "value": Job(["train-rm", "--kind=value", *budget, f"--data={values}", "--eval-fraction=0.2"]),
        "ensemble": Job(["train-rm", *training, "--members=2", "--bootstrap", "--center-members"]),
        "kept-checkpoints": Job(["align", "orpo", *offline, "--keep-checkpoints=2", "--early-stopping=4"]),
        "labeler": Job([*grpo, f"--reward={reward}", f"--labeler={judge}", "--label-budget=30"]),
        "teacher": Job(["align", "distill", *online, f"--teacher={models.get('qwen2')}"]),
        "episodes": Job([*grpo, "--environment=episodes:vowels"]),
        "beam": Job([*search, "--search=beam", "--beam-width=2"], rows),
        "mcts": Job([*search, "--search=mcts", "--simulations=3", "--write=trees"], rows),
        "generate-episodes": Job([*generate, "--environment=episodes:vowels", "--group-size=2"], rows),
        "eval-policy": Job(curves, evaluation),
        "audit-policy": Job(["audit", *sampling, f"--reward={reward}", "--search-calls=40", "--output={}"], evaluation),
        "harden": Job(hardening),
        "rest-mcts": Job([str(recipes / "rest_mcts.py"), *rounds, f"--policy={stage}", f"--value={stage}"], None),
        "alphamath": Job([str(recipes / "alphamath.py"), *rounds, f"--policy={stage}"], None),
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


def carry_out(arguments, tell, log, renames, fatal_rename):
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
    for module, name, during, after in MARKS:
        owner = importlib.import_module(f"rewardkit.{module}")
        (*classes, name) = name.split(".")
        owner = getattr(owner, classes[0]) if classes else owner
        setattr(owner, name, marked(getattr(owner, name), tell, during, after))

    def count_renames(event, paths):
        if event == "os.rename" and Path(paths[1]).is_relative_to(log.with_suffix("")):
            renames.value += 1
            if renames.value == fatal_rename:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count_renames)
    tell.send(("start-up", time.monotonic()))
    try:
        if arguments[0].endswith(".py"):
            sys.argv = arguments
            runpy.run_path(arguments[0], run_name="__main__")
        else:
            command_line(arguments)
    finally:
        tell.send(("done", time.monotonic()))


def attempt(job, folder, aim=None, fatal_rename=None):
    """Run the job with its output in `folder`. `aim` is a visit, and the delay after which the kill comes."""
    (listen, tell) = FORK.Pipe(duplex=False)
    folder.mkdir(exist_ok=True)
    log = folder.with_suffix(".log")
    log.unlink(missing_ok=True)
    arguments = [argument.replace("{}", str(folder / "result")) for argument in job.arguments]
    renames = FORK.RawValue("i", 0)
    child = FORK.Process(target=carry_out, args=(arguments, tell, log, renames, fatal_rename))
    child.start()
    tell.close()
    visits = []
    while True:
        try:
            visits.append(listen.recv())
        except EOFError:
            break
        if aim and len(visits) == aim[0] + 1:
            time.sleep(max(0, visits[-1][1] + aim[1] - time.monotonic()))
            child.kill()
    child.join()
    return Attempt(child.exitcode, log.read_text(), visits, renames.value)


@dataclass(eq=False)
class Prior:
    """A resumed search puts other prompts in one batch, which changes the rounding of a step's probability."""

    value: float

    def __eq__(self, other):
        return math.isclose(self.value, other.value, rel_tol=1e-5)


def comparable(value):
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if key not in OF_THE_ATTEMPT}
        return {key: (Prior if key == "prior" else comparable)(item) for key, item in kept.items()}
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


def kill(number, job, output, undisturbed, rng):
    if number % 2:
        return attempt(job, output, fatal_rename=rng.randint(1, undisturbed.renames))
    visits = undisturbed.visits
    phases = list(dict.fromkeys(phase for phase, _ in visits[:-1]))
    phase = rng.choice(phases)
    visit = rng.choice([n for n, (name, _) in enumerate(visits) if name == phase])
    return attempt(job, output, aim=(visit, rng.uniform(0, visits[visit + 1][1] - visits[visit][1])))


def trials(name, job, output, numbers, calls):
    shutil.rmtree(output, ignore_errors=True)
    calls.value = 0
    undisturbed = attempt(job, output)
    assert undisturbed.status == 0, undisturbed.printed
    expected = contents(output)
    shutil.copytree(output, output.with_name(f"{name}-undisturbed"), dirs_exist_ok=True)
    needed = calls.value
    for number in numbers:
        rng = random.Random(f"{name} {number}")
        landed = "done"
        while landed == "done":  # a kill that came too late is drawn again
            shutil.rmtree(output)
            calls.value = 0
            killed = kill(number, job, output, undisturbed, rng)
            assert killed.status in (0, -signal.SIGKILL), killed.printed
            landed = killed.visits[-1][0]
        looked_finished = bool(job.last_file) and (output / job.last_file).exists()
        again = attempt(job, output)
        files = contents(output)
        if looked_finished:  # then it must be whole, though it may not have cleared up
            files = {path: files[path] for path in files.keys() & expected.keys()}
        differing = sorted(path for path in files | expected if files.get(path, ...) != expected.get(path, ...))
        if differing:
            shutil.copytree(output, output.with_name(f"{name}-{number}"), dirs_exist_ok=True)
        yield {
            **{"job": name, "kill": number, "phase": landed, "finished_already": looked_finished},
            **{"same": not differing and again.status == (2 if looked_finished else 0), "differing": differing},
            **{"judge_calls": needed, "paid_twice": calls.value - needed},
            "said": again.printed[-300:] if again.status else "",
        }


def report(results):
    print(f"\n{sum(result['same'] for result in results)} of {len(results)} kills end in the undisturbed result")
    print(f"{sum(result['finished_already'] for result in results)} came once the output was whole")
    for job in sorted({result["job"] for result in results}):
        own = [result for result in results if result["job"] == job]
        print(f"{job}: {dict(Counter(result['phase'] for result in own))}")
        if needed := own[0]["judge_calls"]:
            twice = [result["paid_twice"] for result in own]
            print(
                f"  judge calls made twice: {sum(twice)} of {len(own)} x {needed}, and at most {max(twice)} for one "
                f"kill, with {CONCURRENCY} under way at a time"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--jobs", nargs="+", help="by default all")
    parser.add_argument("--kills", type=int, default=6, help="of each job")
    options = parser.parse_args()
    (folder := options.folder.absolute()).mkdir(parents=True, exist_ok=True)
    (listen, tell) = FORK.Pipe(duplex=False)
    calls = FORK.Value("i", 0)
    FORK.Process(target=serve_judge, args=(tell, calls), daemon=True).start()
    for module in SLOW_TO_IMPORT:
        importlib.import_module(module)
    tiny.without_curves()
    jobs = jobs_in(folder, listen.recv())
    gc.freeze()  # or each child would copy all of the parent's memory as it collects
    for name in options.jobs or jobs:
        for result in trials(name, jobs[name], folder / "output", range(options.kills), calls):
            (folder / f"kill-{name}-{result['kill']}.json").write_text(json.dumps(result))
            print(json.dumps(result), flush=True)
    report([json.loads(file.read_text()) for file in folder.glob("kill-*.json")])


if __name__ == "__main__":
    main()
