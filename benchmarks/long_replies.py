"""The memory of a DPO step on one pair of 4,096-token responses, over a vocabulary of 150,000.

python benchmarks/long_replies.py [fp32|bf16]

The trunk is tiny and random, so that the logits are what is measured.
"""

import random
import resource
import sys
import tempfile

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import rewardkit as rk

VOCABULARY = 150_000
TOKENS = 4096
GIB = 1 << 30


def main(precision="fp32"):
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w149999")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=VOCABULARY, max_position_embeddings=8192, **sizes)
    )
    rng = random.Random(0)
    pair = {name: "".join(f" w{rng.randrange(9999)}" for _ in range(TOKENS - 1)) for name in ("chosen", "rejected")}
    before = peak()
    with tempfile.TemporaryDirectory() as output:
        settings = {"max_length": 8192, "max_steps": 2, "batch_size": 1, "precision": precision, "report_samples": 0}
        run = rk.align(
            "dpo", model=model, tokenizer=tokenizer, data=[{"prompt": "w5", **pair}], output=output, **settings
        )
    assert not run.summary["data"]["notes"]
    whole = 2 * TOKENS * VOCABULARY * 4
    added = peak() - before
    print(f"The pair's fp32 logits would take {whole / GIB:.2f} GiB, before any copy or gradient.")
    print(f"The run adds {added / GIB:.2f} GiB to {before / GIB:.2f}: {added / whole:.0%} of that.")


def peak():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    main(*sys.argv[1:])
