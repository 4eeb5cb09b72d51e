"""Episodes with a scripted policy, and a tiny one that can learn from an environment's reply."""

import json
import random
from contextlib import contextmanager
from itertools import product

import tiny

import rewardkit as rk
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.templates.settings import chosen_template
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.generation.generator import Completion, Generator, Sampling
from rewardkit.preference.rows import Row
from rewardkit.rollouts.episodes.runner import EpisodeRunner
from rewardkit.rollouts.episodes.session import Seat
from rewardkit.rollouts.episodes.settings import EpisodeSettings

WITH_TOOLS = chosen_template("tools", tiny.CHAT)
COLOURS = ["red", "blue", "cat", "dog"]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def renderer_of(tokenizer=None, max_length=4096):
    tokenizer = tokenizer or tiny.tokenizer(WITH_TOOLS)
    return PolicyRenderer(tokenizer, max_length, True, [tokenizer.eos_token_id])


class Scripted(Generator):
    """An episode's nth turn is `turns[n]`, or the last: a text, to which a stop token is added, or the very ids."""

    def __init__(self, renderer, turns):
        self.renderer = renderer
        self.turns = turns
        self.batches = []

    def generate(self, requests, sampling):
        self.batches.append(requests)
        return [[self.complete(request, request.limited(sampling))] for request in requests]

    def complete(self, request, sampling):
        turn = self.turns[min(request.seed[-1], len(self.turns) - 1)]
        if isinstance(turn, str):
            turn = [*self.renderer.tokenizer.encode(turn, add_special_tokens=False), self.renderer.stop_ids[0]]
        ids = turn[: sampling.max_new_tokens]
        return Completion(ids, [-1.0] * len(ids), ids[-1] in self.renderer.stop_ids)


class Played:
    def __init__(self, trajectories, generator):
        self.all = trajectories
        self.trajectory = trajectories[0]
        self.episode = self.trajectory.episode
        self.batches = generator.batches
        self.tokenizer = generator.renderer.tokenizer

    @property
    def results(self):
        return [message["content"] for message in self.trajectory.response if message["role"] == "tool"]


@contextmanager
def running(turns, renderer=None, max_new_tokens=512, **settings):
    renderer = renderer or renderer_of()
    generator = Scripted(renderer, turns)
    runner = EpisodeRunner(EpisodeSettings.parse(settings, "episodes"), renderer)
    with runner.opened(generator, Sampling(max_new_tokens)):
        yield runner, generator


def play(turns, count=1, prompt="Go", meta=None, **settings):
    row = Row("prompt", "prompts", prompt, meta=meta or {}, source="data", place="row 1")
    with running(turns, **settings) as (runner, generator):
        episodes = [runner.start(Seat(row, (0,), member, member)) for member in range(count)]
        runner.serve(DistributedContext())
        return Played([episode.result() for episode in episodes], generator)


async def echo(row, policy):
    """Only the environment's reply says which word wins, so no policy beats chance without reading it."""
    word = random.Random(policy.seed).choice(COLOURS)
    messages = [{"role": "user", "content": row["prompt"]}]
    messages.append(await policy.chat(messages))
    messages.append({"role": "user", "content": f" {word}"})
    return float((await policy.chat(messages))["content"] == f" {word}")


async def vowels(row, policy):
    """Two turns, with a reward that differs between almost any two random episodes."""
    messages = [{"role": "user", "content": row["prompt"]}]
    for reply in ("again", None):
        messages.append(await policy.chat(messages))
        messages += [{"role": "user", "content": reply}] if reply else []
    return tiny.vowels(rk.Sample("", messages[1]["content"] + messages[-1]["content"]))


async def forgetful(row, policy):
    """Each turn sees only its own observation, so an episode has three sequences."""
    for observation in (row["prompt"], "the tree", "a dog"):
        policy_turn = await policy.chat([{"role": "user", "content": observation}])
        policy.reward(tiny.vowels(rk.Sample("", policy_turn["content"])))


def guessing_model(start, folder):
    """It has learnt the form of `echo`, and answers with any of the words."""
    rows = []
    for number, told, said in product(range(10), COLOURS, COLOURS):
        turns = [("assistant", " yes"), ("user", f" {told}"), ("assistant", f" {said}")]
        rows.append({"prompt": str(number), "response": [{"role": role, "content": text} for role, text in turns]})
    settings = {"learning_rate": 1e-2, "max_steps": 60, "batch_size": 32, "eval_fraction": 0, "report_samples": 0}
    return str(rk.align("sft", model=start, data=rows, output=folder, **settings).output)


def learn_to_echo(algorithm, model, output, **settings):
    prompts = [{"prompt": str(number)} for number in range(10)]
    common = {"max_steps": 120, "learning_rate": 1e-3, "max_new_tokens": 3, "group_size": 4, "eval_every": 120}
    return rk.align(
        algorithm,
        model=model,
        data=prompts * 2,
        eval_data=prompts * 6,
        output=output,
        environment=echo,
        report_samples=0,
        **common | settings,
    )


def mostly_equal(sample):
    """Only the prompts that begin with an even digit get rewards that vary."""
    return tiny.vowels(sample) * (int(sample.prompt[0]) % 2 == 0)
