"""Kill an asynchronous run of episodes ten times with SIGKILL, and check that every prompt is trained on once.

python benchmarks/agents/kills.py runs/agent-kills

It samples on two stand-in vLLM servers, two steps ahead. Each kill comes at a random moment of a later step.
"""

import json
import os
import random
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))

import engines
import tiny

KILLS = 10
STEPS = 40
BATCH = 3
GROUP = 2


def logged_steps(run):
    log = run / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def main(folder):
    model = tiny.Models(folder / "models").get()
    rows = tiny.pairs(STEPS * BATCH)
    run = folder / "run"
    rng = random.Random(0)
    with ExitStack() as servers:
        urls = [servers.enter_context(engines.serving(engines.VllmRoutes(model))) for _ in range(2)]
        command = [sys.executable, "-m", "rewardkit", "align", "grpo", f"--model={model}", f"--output={run}"]
        command += [f"--data={tiny.write_jsonl(folder / 'prompts.jsonl', rows)}", "--environment=episodes:vowels"]
        command += ["--generator=vllm-server", f"--base-url={','.join(urls)}", "--lora-rank=2", "--max-staleness=2"]
        command += [f"--batch-size={BATCH}", f"--group-size={GROUP}", "--max-new-tokens=3", "--save-every=2"]
        options = {"env": os.environ | {"PYTHONPATH": sys.path[0]}, "stderr": (folder / "log.txt").open("w")}
        for kill in range(1, KILLS + 1):
            with subprocess.Popen(command, **options) as process:
                while logged_steps(run) < 3 * kill:
                    assert process.poll() is None, f"see {folder / 'log.txt'}"
                    time.sleep(0.005)
                time.sleep(rng.uniform(0, 0.2))
                process.kill()
            print(f"kill {kill}, with {logged_steps(run)} steps logged", flush=True)
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    trained = Counter(line["prompt"] for line in tiny.read_jsonl(run / "rollouts.jsonl"))
    metrics = tiny.read_jsonl(run / "metrics.jsonl")
    figures = {
        "prompts": len(rows),
        "lost": sum(trained[row["prompt"]] < GROUP for row in rows),
        "repeated": sum(count > GROUP for count in trained.values()),
        "each step logged once": [line["step"] for line in metrics] == list(range(1, STEPS + 1)),
        "largest staleness": max(line["staleness_max"] for line in metrics),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
