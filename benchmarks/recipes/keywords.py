"""A task in which exploring is hard: each topic has three keywords, among 150 words, and a response has three words.

    4 9 t3 :          w5 w121 w64

The policy has learnt to write words at random, and to use those of a hint or of a critique. It has never seen a
topic's keywords. Held-out prompts have the same topics, after other digits.
"""

import random
from statistics import fmean

from worlds.tiny_models import QUIET, once

import rewardkit as rk
from recipes import sums

TOPICS = [f"t{number}" for number in range(8)]
WORDS = [f"w{number}" for number in range(150)]
ONLINE = {"max_new_tokens": 4, "eval_fraction": 0, "report_samples": 0, **QUIET}
HINT = "{criteria}"
REWRITE = "{response} {critique} {prompt}"


def rows(split="train", words=WORDS):
    """400 prompts. `criteria` has a topic's keywords, and `reference` the first."""
    rng = random.Random(0)
    keywords = {topic: rng.sample(words, 3) for topic in TOPICS}
    openings = [f"{a} {b}" for a in range(10) for b in range(10) if (a + b) % 2 == (split == "test")]
    return [
        {"prompt": f"{opening} {topic} :", "criteria": keywords[topic], "reference": keywords[topic][0]}
        for opening in openings
        for topic in TOPICS
    ]


def rubric(sample):
    """The fraction of the keywords that the response has."""
    return fmean(keyword in sample.response_text.split() for keyword in sample.meta["criteria"])


def verifier(sample):
    return float(sample.reference in sample.response_text.split())


def demonstration(rng, words):
    prompt = f"{rng.randrange(10)} {rng.randrange(10)} {rng.choice(TOPICS)} :"
    response = rng.sample(words, 3)
    kind = rng.choice(["plain", "hinted", "hinted", "critiqued", "critiqued"])
    if kind == "hinted":
        prompt = "\n".join(f"- {word}" for word in response[: rng.randint(1, 3)]) + f"\n\n{prompt}"
    elif kind == "critiqued":
        attempt = rng.sample(words, 3)
        answer = response[0]
        prompt = f"{' '.join(attempt)} {'Right.' if answer in attempt else 'Wrong.'} The answer is {answer} {prompt}"
    return {"prompt": prompt, "response": " " + " ".join(response)}


def policy(folder, words=WORDS, demonstrations=24_000):
    rng = random.Random(0)
    tokenizer = sums.new_tokenizer([*TOPICS, *words, ":", "-", "Right.", "Wrong.", "The", "answer", "is"])
    data = [demonstration(rng, words) for _ in range(demonstrations)]
    return once(folder / "keywords", lambda path: sums.pretrain(data, path, tokenizer))


def held_out_score(model, reward, words=WORDS):
    """Over 1,200 responses to plain prompts, of at most four tokens."""
    held_out = rows("test", words) * 3
    texts = [sample.response_text.split()[:4] for sample in sums.sampled(model, held_out)]
    samples = (
        rk.Sample(row["prompt"], " ".join(text), row["reference"], row)
        for row, text in zip(held_out, texts, strict=True)
    )
    return fmean(map(reward, samples))
