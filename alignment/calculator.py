"""Teach a small chat model to use a calculator: python alignment/calculator.py runs/calculator

A short SFT shows it the form of a call, on sums so small that most demonstrations answer them directly. GRPO then
rewards only right answers to sums of six digits, which the model cannot do alone.
"""

import random
import sys
from pathlib import Path

import rewardkit as rk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_FILE = Path(__file__).with_name("calculator_tool.py")
PARAMETERS = {"expression": {"type": "string", "description": "The sum."}}
SCHEMA = {
    "type": "function",
    "function": {
        "name": "calculator",
        "description": "Work out a sum.",
        "parameters": {"type": "object", "properties": PARAMETERS, "required": ["expression"]},
        "return": {"type": "number"},
    },
}


def problems(count: int, digits: int, seed: int) -> list[dict]:
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        first, second = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
        rows.append(
            {"prompt": f"What is {first} + {second}?", "sum": f"{first} + {second}", "reference": first + second}
        )
    return rows


def demonstration(problem: dict, calls: bool) -> dict:
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": problem["sum"]}}}
    turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(problem["reference"])}]
    answer = {"role": "assistant", "content": f"The answer is {problem['reference']}."}
    return {"prompt": problem["prompt"], "response": [*turns, answer] if calls else [answer], "tools": [SCHEMA]}


def main(output: Path, model: str = MODEL, sft_rows: int = 320, steps: int = 12, unseen: int = 200) -> rk.Run:
    demonstrations = [demonstration(row, calls=n % 4 == 0) for n, row in enumerate(problems(sft_rows, 2, seed=0))]
    start = rk.align(
        "sft",
        model=model,
        data=demonstrations,
        output=output / "sft",
        chat_template_file="tools",  # SmolLM2's own template leaves tools out
        eval_fraction=0,
        report_samples=0,
    )
    return rk.align(
        "grpo",
        model=start.output,
        data=problems(8 * steps, 6, seed=1),
        eval_data=problems(unseen, 6, seed=2),
        output=output / "grpo",
        tools=TOOL_FILE,
        reward="math",
        max_turns=3,
        max_new_tokens=48,
        max_length=512,
        batch_size=8,
        max_eval_rows=unseen,
        eval_samples=1,
        eval_every=steps,
    )


if __name__ == "__main__":
    print(main(Path(sys.argv[1])))
