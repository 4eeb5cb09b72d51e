"""The `--dry-run` plans of the recipes for big models.

python benchmarks/plans.py dialogue.jsonl

No big model is downloaded: each is a config with its published sizes, beside SmolLM2's tokenizer.
"""

import sys
import tempfile
from bisect import bisect_left
from pathlib import Path

import transformers
import yaml

import rewardkit as rk
from rewardkit.engine.training.memory.planning import HEADROOM

SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN_7B = ("qwen2", 152_064, (3584, 18_944, 28, 28, 4))
LLAMA_70B = ("llama", 128_256, (8192, 28_672, 80, 64, 8))
CONTEXT = 131_072
PROMPT_TOKENS = 256
#: The algorithm, the model, its devices, and the GiB of each.
RECIPES = {
    "reward_models/7b_one_card.yaml": (None, QWEN_7B, 1, 79),
    "alignment/ppo_7b_eight_cards.yaml": ("ppo", QWEN_7B, 8, 79),
    "alignment/dpo_70b_eight_nodes.yaml": ("dpo", LLAMA_70B, 64, 79),
}


def described(folder, family, vocabulary, sizes, **more):
    fields = {"vocab_size": vocabulary, "max_position_embeddings": CONTEXT, **dict(zip(SIZES, sizes, strict=True))}
    transformers.AutoConfig.for_model(family, **fields, **more).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct").save_pretrained(folder)
    return folder


def plan(algorithm, settings):
    return rk.align(algorithm, **settings) if algorithm else rk.train_rm(**settings)


def holds(algorithm, settings, tokens):
    """Whether the plan still fits when responses fill `tokens`, with the estimate's headroom to spare."""
    room = tokens - PROMPT_TOKENS
    longest = {"prompt": " the" * (PROMPT_TOKENS // 2), "chosen": " yes" * room, "rejected": " no" * room}
    rows = [longest, *({"prompt": f"{n}", "chosen": "yes", "rejected": "no"} for n in range(1024))]
    changes = {"data": rows, "max_length": tokens, "eval_fraction": 0, "epochs": 1, "max_steps": None}
    memory = plan(algorithm, settings | changes | ({"max_new_tokens": room} if algorithm == "ppo" else {})).memory
    return memory["peak_bytes"] <= (1 - HEADROOM) * memory["device_bytes"]


def longest_sequence(algorithm, settings):
    """By bisection, in whole thousands."""
    lengths = range(1024, CONTEXT + 1, 1024)
    return 1024 * bisect_left(lengths, True, key=lambda tokens: not holds(algorithm, settings, tokens))


def main(data):
    for recipe, (algorithm, model, processes, memory) in RECIPES.items():
        with tempfile.TemporaryDirectory() as folder:
            settings = yaml.safe_load((Path(__file__).parent.parent / recipe).read_text())
            settings |= {"model": described(f"{folder}/model", *model), "data": [data] * 8, "output": f"{folder}/run"}
            settings |= {"dry_run": True, "plan_device": "cuda", "plan_processes": processes, "device_memory": memory}
            if processes > 1:
                settings["strategy"] = "fsdp"
            if "reward" in settings:
                head = {"num_labels": 1, "architectures": ["Qwen2ForSequenceClassification"]}
                settings["reward"] = described(f"{folder}/reward", *model, **head)
            print(recipe, plan(algorithm, settings), sep="\n")
            print(f"Longest sequence: {longest_sequence(algorithm, settings):,} tokens\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
