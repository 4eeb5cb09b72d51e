"""Language models of two layers and about 110,000 weights, whose tokens are words."""

from pathlib import Path

import torch
import transformers
from filelock import FileLock
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

import rewardkit as rk

TOKEN = r"==|\w+|\S"
QUIET = {"shared_prefix": False, "save_every": 0}


def once(path, make):
    """`path`, which `make(path)` writes unless an earlier or a parallel process has."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.making"):
        if not (path.is_file() or (path / "rewardkit.json").exists()):
            make(path)
    return path


def pretrain(rows, folder, seed=0, initial_std=0.02):
    """A new model that has learnt `rows`, and knows only their words."""
    inner = Tokenizer(models.WordLevel({}, "<unk>"))
    inner.normalizer = normalizers.Lowercase()
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(TOKEN), "removed", invert=True)
    texts = ((row["prompt"] + row["response"]).lower() for row in rows)
    words = sorted({word for text in texts for word, _ in inner.pre_tokenizer.pre_tokenize_str(text)})
    words = ["<unk>", "<eos>", "<pad>", *words]
    inner.model = models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    special = {"eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)
    size = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": 128, "n_positions": 128}
    config = transformers.GPT2Config(**size, vocab_size=len(words), bos_token_id=1, eos_token_id=1)
    config.activation_function = "gelu"
    config.initializer_range = initial_std
    torch.manual_seed(seed)
    start = {"model": transformers.GPT2LMHeadModel(config), "tokenizer": tokenizer, "seed": seed}
    budget = {"epochs": 3, "batch_size": 64, "learning_rate": 5e-3, "eval_fraction": 0, "report_samples": 0}
    rk.align("sft", data=rows, output=folder, overwrite=True, **start, **budget, **QUIET)
