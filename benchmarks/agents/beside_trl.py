"""A GRPO step on the calculator task, here and in TRL: one model, tool, reward, batch, KL weight and update.

python benchmarks/agents/beside_trl.py runs/calculator/grpo [MICRO_BATCH ...]

The model is the recipe's, so nearly every episode calls the tool. The learning rate is too low to change that.
TRL runs at several micro-batch sizes, and its best counts. Run nothing else meanwhile.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(Path(__file__).parents[2] / "alignment"))
os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"

import calculator
import calculator_tool
import torch
import transformers
import trl
from datasets import Dataset
from trl.chat_template_utils import qwen3_template

import rewardkit as rk

STEPS = 3  # after one that warms up
PROMPTS = 4
GROUP = 8
MICRO_BATCHES = (4, 8)
ROWS = calculator.problems(PROMPTS * (STEPS + 1), 6, seed=1)
COMMON = {"learning_rate": 1e-9, "beta": 0.04, "max_steps": STEPS + 1}


def is_right(answer, reference):
    return float(str(reference) in answer)


def ours(model, output):
    run = rk.align(
        "grpo",
        model=model,
        data=ROWS,
        output=output,
        tools=calculator.TOOL_FILE,
        reward=lambda sample: is_right(sample.answer, sample.reference),
        batch_size=PROMPTS,
        group_size=GROUP,
        minibatches=1,
        max_turns=3,
        max_new_tokens=48,
        max_length=512,
        shuffle=False,
        report_samples=0,
        **COMMON,
    )
    return [(line["seconds"], line["length"], line["reward"]) for line in run.metrics[1:]]


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.steps = []
        self.began = time.perf_counter()

    def on_log(self, *_, logs, **__):
        if "reward" in logs:
            self.steps.append((time.perf_counter() - self.began, logs["completions/mean_length"], logs["reward"]))
        self.began = time.perf_counter()


def theirs(model, output, micro_batch):
    def reward(completions, reference, **_):
        return [is_right(turns[-1]["content"], answer) for turns, answer in zip(completions, reference, strict=True)]

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.response_template = qwen3_template  # calls are written as Qwen's are
    config = trl.GRPOConfig(
        output_dir=output,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=PROMPTS * GROUP // micro_batch,
        num_generations=GROUP,
        max_completion_length=144,
        max_tool_calling_iterations=2,
        shuffle_dataset=False,
        gradient_checkpointing=False,
        model_init_kwargs={"dtype": torch.float32},
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **COMMON,
    )
    rows = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS])
    clock = Clock()
    extras = {"processing_class": tokenizer, "tools": [calculator_tool.calculator], "callbacks": [clock]}
    trl.GRPOTrainer(model, reward, config, train_dataset=rows, **extras).train()
    return clock.steps[1:]


def report(name, steps):
    seconds, tokens, rewards = zip(*steps, strict=True)
    print(f"{name}: {median(seconds):.1f} s a step, {fmean(tokens):.1f} tokens an episode, reward {fmean(rewards):.2f}")
    return median(seconds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        our_seconds = report("rewardkit", ours(sys.argv[1], f"{scratch}/ours"))
        sizes = map(int, sys.argv[2:] or MICRO_BATCHES)
        best = min(report(f"TRL, micro-batch {size}", theirs(sys.argv[1], scratch, size)) for size in sizes)
    print(f"{best / our_seconds:.2f} times as fast")
