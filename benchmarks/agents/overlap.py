"""Seconds a step at staleness 0 and 1, with a stand-in hosted judge that takes as long as the rest of a step.

python benchmarks/agents/overlap.py runs/overlap                         # single turns
python benchmarks/agents/overlap.py runs/overlap runs/calculator/sft     # tool episodes

Run nothing else meanwhile.
"""

import sys
import time
from pathlib import Path
from statistics import fmean

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))
sys.path.insert(0, str(Path(__file__).parents[2] / "alignment"))

import calculator
import judge_server

import rewardkit as rk

STEPS = 9
#: The first steps fill the pipeline, and the last has nothing left to sample.
TIMED = slice(2, -1)


def step_seconds(output, judge_seconds, staleness, **task):
    def answer(prompt):
        time.sleep(judge_seconds)
        return judge_server.any_judge(prompt)

    with judge_server.running(answer) as judge:
        run = rk.align(
            "grpo",
            data=calculator.problems(4 * STEPS, 6, seed=1),
            output=output,
            overwrite=True,
            reward=judge.spec(concurrency=16),  # a step's calls all wait at once
            max_staleness=staleness,
            batch_size=4,
            group_size=4,
            max_new_tokens=48,
            max_length=512,
            learning_rate=1e-9,  # so that every run samples alike
            report_samples=0,
            **task,
        )
    return fmean(line["seconds"] for line in run.metrics[TIMED])


if __name__ == "__main__":
    output = Path(sys.argv[1])
    task = {"model": sys.argv[2], "tools": calculator.TOOL_FILE} if sys.argv[2:] else {"model": calculator.MODEL}
    rest = step_seconds(output, 0, 0, **task)
    synchronous, ahead = (step_seconds(output, rest, staleness, **task) for staleness in (0, 1))
    print(f"no wait {rest:.2f} s; staleness 0 {synchronous:.2f} s; staleness 1 {ahead:.2f} s")
    print(f"{synchronous / ahead:.2f} times as fast")
