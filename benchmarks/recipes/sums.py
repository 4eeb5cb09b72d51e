"""A short form of step_task.py, and a tiny policy that is partly right on it. Sums are modulo 10.

    3 +4 +9 +2 ?          3 +4 = 7

                          7 +9 = 6

                          6 +2 = 8

The policy has imitated a solver that slips in a quarter of its sums. A problem belongs to one split, by its text.
"""

import itertools
import random
import zlib
from statistics import fmean

import torch
import transformers
from tokenizers import Regex, Tokenizer, models, pre_tokenizers
from worlds.tiny_models import QUIET, once

import rewardkit as rk
from recipes import Arm

STEPS = 3
SLIP = 0.25
MAX_NEW_TOKENS = 16
#: For `rk.align`, with an online algorithm.
ONLINE = {"max_new_tokens": MAX_NEW_TOKENS, "eval_fraction": 0, "report_samples": 0, **QUIET}
WORDS = [*"0123456789=?", *(f"+{number}" for number in range(1, 10)), "\n\n"]
SPECIAL = {"unk_token": "<unk>", "eos_token": "<eos>", "pad_token": "<pad>"}
#: A special token that is in no text.
UNUSED = "<unused>"


def solve(prompt, rng=None, slip=0.0):
    """A solver's steps. Each sum is wrong with probability `slip`, and the next step goes on from it."""
    value, *numbers = map(int, prompt.split()[:-1])
    steps = []
    for number in numbers:
        error = rng.randint(1, 9) if slip and rng.random() < slip else 0
        result = (value + number + error) % 10
        steps.append(f"{value} +{number} = {result}")
        value = result
    return steps


def as_response(steps):
    return " " + " \n\n ".join(steps)


def rows(split="train"):
    """Every problem of "train" (about 6,500) or "test" (about 730), shuffled, with its answer as `reference`."""
    problems = itertools.product(range(10), *[range(1, 10)] * STEPS)
    prompts = [" +".join(map(str, numbers)) + " ?" for numbers in problems]
    prompts = [prompt for prompt in prompts if (zlib.crc32(prompt.encode()) % 10 == 0) == (split == "test")]
    random.Random(0).shuffle(prompts)
    return [{"prompt": prompt, "reference": solve(prompt)[-1][-1]} for prompt in prompts]


def verifier(sample):
    """1 if the response ends on the right answer, and otherwise 0."""
    return float(sample.response_text.split()[-2:] == ["=", str(sample.reference)])


def demonstrations(count, slip=SLIP, seed=0):
    rng = random.Random(seed)
    prompts = (row["prompt"] for row in rng.choices(rows(), k=count))
    return [{"prompt": prompt, "response": as_response(solve(prompt, rng, slip))} for prompt in prompts]


def new_tokenizer(more_words=(), pattern=r"\n\n|\S+"):
    """A token is a match of `pattern`. Text is decoded with a space between tokens."""
    words = [*SPECIAL.values(), UNUSED, *WORDS, *more_words]
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    inner.add_special_tokens([UNUSED])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **SPECIAL)


def pretrain(data, folder, tokenizer=None):
    """A new model of two layers and about 85,000 weights, after one pass over `data`."""
    tokenizer = tokenizer or new_tokenizer()
    size = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": 1, "pad_token_id": 2}
    config = transformers.LlamaConfig(**size, **ids, max_position_embeddings=128, initializer_range=0.08)
    torch.manual_seed(0)
    start = {"model": transformers.LlamaForCausalLM(config), "tokenizer": tokenizer}
    budget = {"epochs": 1, "batch_size": 32, "learning_rate": 5e-3, "eval_fraction": 0, "report_samples": 0}
    rk.align("sft", data=data, output=folder, overwrite=True, **start, **budget, **QUIET)


def policy(folder):
    """The path of the policy, which is trained on first use."""
    return once(folder / "sums", lambda path: pretrain(demonstrations(24_000), path))


def sampled(model, held_out, count=1, temperature=1.0):
    """`count` responses to each row, as `rk.Sample`s. The prompts must have equally many tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    repeated = [row for row in held_out for _ in range(count)]
    prompts = torch.tensor(tokenizer([row["prompt"] for row in repeated])["input_ids"])
    how = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
    torch.manual_seed(0)
    ids = network.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=MAX_NEW_TOKENS, **how)
    texts = tokenizer.batch_decode(ids[:, prompts.shape[1] :], skip_special_tokens=True)
    return [
        rk.Sample(row["prompt"], " " + text, reference=row["reference"])
        for row, text in zip(repeated, texts, strict=True)
    ]


def accuracy(model, count=4, temperature=1.0):
    """The fraction of right answers among `count` samples for each held-out problem."""
    return fmean(map(verifier, sampled(model, rows("test"), count, temperature)))


def trained(algorithm, folder, name, seed, **settings):
    """The `Arm` of an online run from the policy, which is kept in a folder of this `name`."""
    data = random.Random(seed).sample(rows(), settings["max_steps"] * settings["batch_size"])
    start = {"model": policy(folder), "data": data, "reward": verifier, "seed": seed, "micro_batch_tokens": 4096}
    output = folder / "runs" / f"{name}-{seed}"
    rk.align(algorithm, output=output, overwrite=True, **start, **ONLINE, **settings)
    return Arm(accuracy(output), len(data) * settings["group_size"])
