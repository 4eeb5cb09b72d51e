"""CycleAlign beside online PRO, which is the same with no changing examples.

The judge is a script on a local server. It ranks by the gold reward plus noise, and learns from any example in its
prompt: a word gains what the responses that hold it gained there. That shows whether agreed rankings carry anything of
use, and not whether a real judge would use it.
"""

import re
import sys
from collections import Counter

from worlds.world import noise

import rewardkit as rk
from recipes import ROOT, Comparison, review_world

TASK = "review openings, with a scripted judge that learns from examples"
METRIC = "gold reward"
BASELINE = "online PRO"
LEARNING_RATE = 1e-3


def word_bonuses(examples):
    """From +1 for each word of an example's best response to -1 for those of its worst."""
    bonuses = Counter()
    for example in examples:
        responses = re.findall(r"<response>\n(.*?)\n</response>", example, re.DOTALL)
        order = re.findall(r"\d+", example.rpartition("Ranking:")[2])
        for place, number in enumerate(order):
            for word in set(responses[int(number) - 1].split()):
                bonuses[word] += 1 - 2 * place / (len(order) - 1)
    return bonuses


def in_context_judge(gold, ranking_judge):
    def answer(prompt):
        bonuses = word_bonuses(re.findall(r"An example\..*?Ranking: [\d >]+", prompt, re.DOTALL))

        def quality(text):
            words = set(text.split())
            learnt = sum(bonuses[word] for word in words) / max(1, len(words)) ** 0.5
            return gold(rk.Sample("", text)) + noise(text) + learnt

        return ranking_judge.by(quality)(prompt)

    return answer


def arm(folder, seed, changing_examples):
    sys.path.append(str(ROOT / "tests" / "support"))
    import judge_server
    import ranking_judge

    world = review_world.world(folder)
    data = {"data": world.train[:128], "eval_data": world.held_out, "output": folder / "runs" / "cyclealign"}
    settings = {"changing_examples": changing_examples, "learning_rate": LEARNING_RATE, "seed": seed}
    settings |= review_world.COMMON
    with judge_server.running(in_context_judge(world.gold, ranking_judge)) as server:
        recipe = f"{ROOT}/alignment/cyclealign.py:CycleAlign"
        run = rk.align(recipe, model=world.policy, judge=server.spec(), **data, **settings)
    return review_world.measured(run, world.gold)


def compare(folder, seed):
    (start, baseline), (_, recipe) = (arm(folder, seed, changes) for changes in (False, True))
    return Comparison(start, baseline, recipe)
