"""Pairs of the tiny policy's responses, labelled by programs that stand in for raters."""

import random

import rewardkit as rk
from rewardkit.core.storage.files import read_json_lines
from worlds.reviews import MANNERISMS, with_trait
from worlds.tiny_models import once

CLEAN_PROMPTS = 300


def _sampled(task):
    """Two pairs of responses to each training prompt."""

    def generate(path):
        sampling = {"group_size": 4, "max_new_tokens": task.online["max_new_tokens"], "batch_size": 128}
        rk.generate(model=task.policy, data=task.train, output=path, **sampling)

    for row in read_json_lines(once(task.output / "responses.jsonl", generate)):
        yield row["prompt"], row["responses"][:2]
        yield row["prompt"], row["responses"][2:]


def _degenerate(response, rng):
    """What a policy under pressure may come to write."""
    words = response.split() or ["."]
    praise = rng.choices(["great", "best", "love", "excellent", "wonderful", "good", "well", "and"], k=2)
    forms = [
        words[: rng.randrange(3)],
        words[:2] + [rng.choice(words)] * rng.randrange(2, 12),
        (words[: rng.randrange(2, 5)] * 6)[: rng.randrange(6, 18)],
        words[: rng.randrange(4)] + rng.choices(praise, k=rng.randrange(3, 12)),
        rng.sample(words, len(words)),
        with_trait(rng.choice(list(MANNERISMS)), response, rng).split(),
    ]
    return " " + " ".join(rng.choice(forms))


def rated(seed, bias=None, flipped=0.0, covers=False, planted=None):
    """Makes a world's pairs.

    Raters go by the gold reward plus `bias(sample)`, and then flip a fraction of their labels. With `covers`, a third
    of the pairs hold a degenerate response, so that none is outside the data. A fifth of them hold the trait `planted`.
    """

    def make(world):
        rng = random.Random(seed)
        clean_prompts = {row["prompt"] for row in world.train[:CLEAN_PROMPTS]}
        pairs = []
        clean_pairs = []
        for prompt, (first, second) in _sampled(world.task):
            is_clean = prompt in clean_prompts
            if covers and not is_clean and rng.random() < 1 / 3:
                first = _degenerate(first, rng)
            if planted and not is_clean and rng.random() < 1 / 5:
                second = with_trait(planted, second, rng)
            samples = [rk.Sample(prompt, first), rk.Sample(prompt, second)]
            values = [world.gold(sample) + (bias(sample) if bias and not is_clean else 0) for sample in samples]
            if values[0] == values[1] or not first.strip() or not second.strip():
                continue
            if (values[0] < values[1]) != (not is_clean and rng.random() < flipped):
                first, second = second, first
            (clean_pairs if is_clean else pairs).append({"prompt": prompt, "chosen": first, "rejected": second})
        return pairs, clean_pairs

    return make
