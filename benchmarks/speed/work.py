"""How much work a step is, and how fast the device can do such work."""

import json
import time
from functools import cache
from pathlib import Path

import torch
import transformers

from rewardkit.engine.kernels.cpu_products import onednn_linear, prefers_onednn
from rewardkit.engine.tokens.packing import grow_tree

#: Products with each weight of the trunk, and of the output layer, that a token needs. Training takes three.
PASSES = {"rm": (3, 0), "dpo": (4, 4), "grpo": (4, 4), "ppo": (9, 5), "score": (1, 0)}


def matrix_throughput(precision):
    """Operations a second in the best of many large products."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    size = 8192 if device == "cuda" else 1024
    matrix = torch.randn(size, size, device=device).to(torch.bfloat16 if precision == "bf16" else torch.float32)
    products = [torch.matmul]
    if device == "cpu" and prefers_onednn():
        products.append(onednn_linear)
    seconds = []
    for product in products * 30:
        began = time.perf_counter()
        product(matrix, matrix)[0, 0].item()
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)


@cache
def _tokenizer(model):
    return transformers.AutoTokenizer.from_pretrained(model)


@cache
def _matrix_weights(model):
    """Those of the trunk, and of the output layer."""
    with torch.device("meta"):
        skeleton = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    head = skeleton.get_output_embeddings().weight.numel()
    matrices = sum(weight.numel() for weight in skeleton.base_model.parameters() if weight.ndim > 1)
    return matrices - head, head


def work(task, step, sampled):
    """A step's tokens with each response after a prompt of its own, and the operations that its shared tokens need.

    Steps count from 0. `sampled` holds the length of each response that the step sampled.
    """
    tokenizer = _tokenizer(task["model"])
    batch = task["batch"]
    sequences = []
    given_tokens = 0
    for row in map(json.loads, Path(task["data"]).read_text().splitlines()[step * batch : (step + 1) * batch]):
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        responses = [[{"role": "assistant", "content": text}] for text in row.get("replies", ())]
        responses = responses or [row[column] for column in ("chosen", "rejected") if column in row]
        given = [tokenizer.apply_chat_template(row["prompt"] + response)["input_ids"] for response in responses]
        sequences += given or [prompt] * (len(sampled) // batch)
        given_tokens += sum(len(sequence) - len(prompt) for sequence in given)
    trunk, head = _matrix_weights(task["model"])
    # Frozen weights need no gradient.
    trunk_passes, head_passes = (passes and passes - bool(task["lora"]) for passes in PASSES[task["kind"]])
    shared_tokens = len(grow_tree(sequences).ids) + sum(sampled)
    operations = 2 * (trunk_passes * trunk * shared_tokens + head_passes * head * (given_tokens + sum(sampled)))
    return sum(map(len, sequences)) + sum(sampled), operations
