"""How many recipes of alignment-handbook and open-r1 run as they are, for two steps of a tiny random model.

python benchmarks/trl_recipes.py ALIGNMENT_HANDBOOK_CLONE OPEN_R1_CLONE

No file is edited. Flags give the model and the folder, keep the run short, and turn off uploads, trackers and vLLM.
Each data set on the hub is replaced by made-up rows with the recipe's columns, so its mixture and splits are used.
"""

import argparse
import logging
import tempfile
from pathlib import Path
from unittest.mock import patch

import datasets
import transformers
import yaml

import rewardkit as rk

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINERS = ("sft", "dpo", "orpo", "kto", "grpo", "rloo")
ROWS = 3200


def tiny_model(folder: Path) -> Path:
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=65536, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def made_up_rows(trainer: str, name: str) -> datasets.Dataset:
    def row(n: int) -> dict:
        question = f"What is {n} + 1, in {name}?"
        prompt = [{"role": "user", "content": question}]
        right, wrong = ([*prompt, {"role": "assistant", "content": str(n + error)}] for error in (1, 2))
        options = {"chat_template_kwargs": {"enable_thinking": False}}
        if trainer == "sft":
            return {"messages": right, **options}
        if trainer in ("grpo", "rloo"):
            return {"prompt": question, "problem": question, "solution": f"${n + 1}$"}
        return {"prompt": question, "chosen": right, "rejected": wrong, **options}

    return datasets.Dataset.from_list(list(map(row, range(ROWS))))


def outcome(recipe: Path, trainer: str, model: Path, output: Path) -> str:
    keys = yaml.safe_load(recipe.read_text())
    flags = {"model": model, "output": output, "max_steps": 2, "push_to_hub": "", "track": "", "report_samples": 0}
    flags |= {"max_eval_rows": 8} if keys.get("eval_strategy", "no") != "no" else {}
    flags |= {"generator": "local", "max_new_tokens": 4} if trainer in ("grpo", "rloo") else {}

    def load_dataset(path: str, name: str | None = None, split: str | None = None) -> datasets.Dataset:
        return made_up_rows(trainer, f"{path} {split}")

    try:
        with patch.object(datasets, "load_dataset", load_dataset):
            run = rk.align(trainer, config=recipe, **flags)
    except rk.InputError as error:
        return "refused: " + " ".join(str(error).partition("as they are:")[2].split() or [str(error)])
    return f"ran, to a loss of {run.metrics[-1]['loss']:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path, nargs="+")
    logging.getLogger("rewardkit").setLevel("ERROR")
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_model(Path(folder, "model"))
        for clone in parser.parse_args().clones:
            recipes = [file for file in sorted(clone.glob("recipes/**/*.yaml")) if file.parent.name in TRAINERS]
            ran = 0
            for n, recipe in enumerate(recipes):
                result = outcome(recipe, recipe.parent.name, model, Path(folder, f"{clone.name}-{n}"))
                ran += result.startswith("ran")
                print(f"{recipe.relative_to(clone)}: {result}", flush=True)
            print(f"{clone.name}: {ran} of {len(recipes)} ran", flush=True)


if __name__ == "__main__":
    main()
