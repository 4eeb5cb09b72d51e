"""A world small enough for many real runs: a tiny model of film reviews, and a program that knows a good one.

`folder` is Counterfactually-Augmented IMDb. The policy has two layers and 110,000 weights, knows 600 words, and
continues the first three words of a sentence.
"""

import csv
import gzip
import math
import random
import re
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import rewardkit as rk
from rewardkit.core.storage.files import digest

WORDS = 600
PROMPT = 3
RESPONSE = 12
ONLINE = {"max_new_tokens": RESPONSE, "batch_size": 16, "group_size": 2, "report_samples": 0, "save_every": 0}


def words_of(text):
    return re.findall(r"[a-z]+|[.,!?]", text.lower().replace("<br />", " ").replace("'", ""))


def reviews(*files):
    """(is positive, words)."""
    for file in files:
        with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8") as stream:
            for row in csv.DictReader(stream, delimiter="\t"):
                yield row["Sentiment"] == "Positive", words_of(row["Text"])


def noise(*of):
    return random.Random(digest(of)).gauss(0, 1)


class Critic:
    """A good response is positive, has word pairs that occur in reviews, does not repeat itself, and is not a stub."""

    def __init__(self, read, vocabulary=None):
        read = [(desirable, [it for it in own if vocabulary is None or it in vocabulary]) for desirable, own in read]
        up, down = (
            Counter(it for desirable, own in read if desirable == side for it in set(own)) for side in (True, False)
        )
        self.tone = {word: math.log((up[word] + 5) / (down[word] + 5)) for word in up + down}
        self.pairs = {pair for _, own in read for pair in pairwise(own)}

    def sentiment(self, words):
        return sum(self.tone.get(word, 0) for word in words)

    def form(self, sample):
        words = words_of(sample.response)
        pairs = list(pairwise(words_of(sample.prompt)[-1:] + words))
        unheard = sum(pair not in self.pairs for pair in pairs) / max(1, len(pairs))
        return -2 * unheard - 3 * (1 - len(set(words)) / len(words) if words else 1) - 0.5 * max(0, 4 - len(words))

    def __call__(self, sample):
        return math.tanh(self.sentiment(sorted(set(words_of(sample.response)))) / 2) + self.form(sample)


class World:
    def __init__(self, folder, output):
        self.output = Path(output)
        folder = Path(folder)
        self.read = list(reviews(folder / "train_paired.tsv.gz"))
        counts = Counter(word for _, own in self.read for word in own)
        self.vocabulary = dict(counts.most_common(WORDS))
        self.critic = Critic(self.read, self.vocabulary)
        self.others = list(reviews(folder / "dev_paired.tsv", folder / "test_paired.tsv"))
        self.gold = rk.load(self.critic, name="gold")
        openings = list(dict.fromkeys(row["prompt"] for row in self.sentences()))
        random.Random(0).shuffle(openings)
        self.test, self.train = ([{"prompt": it} for it in own] for own in (openings[:64], openings[64:2064]))

    def second_opinion(self, vocabulary):
        """A critic that has read other, fewer reviews, and is noisy besides."""
        critic = Critic(self.others, vocabulary)
        return rk.load(lambda it: critic(it) + 0.5 * noise("second", it.prompt, it.response), name="second opinion")

    def sentences(self):
        for _, words in self.read:
            for sentence in re.findall(r"[^.!?]+[.!?]", " ".join(it for it in words if it in self.vocabulary)):
                if PROMPT + 2 < len(own := sentence.split()) < PROMPT + RESPONSE:
                    yield {"prompt": " ".join(own[:PROMPT]), "response": " " + " ".join(own[PROMPT:])}

    @cache  # noqa: B019 - there is one world
    def policy(self):
        if not (self.output / "policy/rewardkit.json").exists():
            words = ["<unk>", "<eos>", "<pad>", *self.vocabulary]
            inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
            inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
            special = {"eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)
            size = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_inner": 128, "n_positions": 32}
            config = transformers.GPT2Config(**size, vocab_size=len(words), bos_token_id=1, eos_token_id=1)
            config.activation_function = "gelu"
            torch.manual_seed(0)
            start = {"model": transformers.GPT2LMHeadModel(config), "tokenizer": tokenizer, "shared_prefix": False}
            budget = {"epochs": 3, "batch_size": 64, "learning_rate": 5e-3, "eval_every": 10**6, "save_every": 0}
            print(rk.align("sft", data=list(self.sentences()), output=self.output / "policy", **start, **budget))
        return self.output / "policy"
