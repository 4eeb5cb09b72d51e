"""rewardkit's side. Only the workload is set here: whatever decides speed is left at its default."""

import json
import logging
from functools import partial
from pathlib import Path

import torch
from turns import GROUP, Turns, text_length

import rewardkit as rk
from rewardkit.engine.training.loop import Loop

PROFILE_ROWS = 50


class Messages(logging.Handler):
    """What the run says, which includes its own choices and any fallback."""

    def __init__(self):
        super().__init__()
        self.notes = []
        self.warnings = []

    def emit(self, record):
        (self.warnings if record.levelno >= logging.WARNING else self.notes).append(record.getMessage())


class Reporter:
    """The callback that ends each step's turn."""

    def __init__(self, turns, memory_estimate):
        self.turns = turns
        self.memory_estimate = memory_estimate
        self.profiler = None
        self.messages = Messages()
        logging.getLogger("rewardkit").addHandler(self.messages)

    def __call__(self, metrics):
        task = self.turns.task
        log = Path(task.output, "rollouts.jsonl")
        lines = map(json.loads, log.read_text().splitlines()) if log.exists() else ()
        self.turns.end(
            loss=metrics["loss"],
            sampled=[line["tokens"] for line in lines if line["step"] == metrics["step"]],
            estimate=self.memory_estimate,
            notes=self.messages.notes,
            warnings=self.messages.warnings,
            profile=self.finish_profile() if self.profiler else None,
        )
        if metrics["step"] + 1 == task.profiled_step:
            self.profiler = torch.profiler.profile()
            self.profiler.start()

    def finish_profile(self):
        self.profiler.stop()
        averages = self.profiler.key_averages()
        self.profiler = None
        orders = ["self_device_time_total"] * torch.cuda.is_available() + ["self_cpu_time_total"]
        tables = (averages.table(sort_by=order, row_limit=PROFILE_ROWS, max_name_column_width=90) for order in orders)
        return "\n".join(tables)


def score(turns):
    reward = rk.load({"type": "model", "path": turns.task.reward, "precision": turns.task.precision})
    turns.begin()
    while True:
        pairs = [(row["prompt"], response) for row in turns.batch() for response in row["replies"]]
        turns.end(scores=reward(*map(list, zip(*pairs, strict=True))))


def command_for(task):
    shared = {"data": task.data, "output": task.output, "batch_size": task.batch, "precision": task.precision}
    shared |= {"max_steps": 1000, "shuffle": False, "eval_fraction": 0, "max_length": 8192}
    shared |= {"learning_rate": task.learning_rate, "schedule": "constant", "warmup_steps": 0, "lora_rank": task.lora}
    if task.kind == "rm":
        return partial(rk.train_rm, model=task.reward, **shared)
    online = {"max_new_tokens": task.new_tokens, "minibatches": 1, "update_epochs": 1}
    online |= {"generator": "vllm"} if task.vllm else {}
    reward_model = {"type": "model", "path": task.reward, "precision": task.precision}
    own = {
        "dpo": {"beta": 0.1},
        "grpo": {**online, "group_size": GROUP, "beta": 0, "reward": lambda sample: text_length(sample.response)},
        "ppo": {**online, "group_size": 1, "reward": reward_model, "critic": "reward"},
    }
    return partial(rk.align, task.kind, model=task.model, report_samples=0, **shared, **own[task.kind])


def train(turns):
    command = command_for(turns.task)
    estimate = command(dry_run=True).memory if turns.task.estimate else None
    run = Loop.run
    Loop.run = lambda *arguments: (turns.begin(), run(*arguments))
    command(callbacks=[Reporter(turns, estimate)])


if __name__ == "__main__":
    turns = Turns()
    (score if turns.task.kind == "score" else train)(turns)
