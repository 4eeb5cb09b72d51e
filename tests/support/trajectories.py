"""Trajectories made by hand, so that an algorithm can be tested with no run folder."""

import torch

from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.core.loading.imports import import_ours
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.tokens.packing import Example
from rewardkit.generation.generator import Sampling
from rewardkit.preference.rows import Row
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.trajectory import Group, Trajectory, Turn

PROMPT_IDS = [5, 6, 7]


def trajectory_of(reward, token_ids=(8, 9), turns=None):
    """`turns` are the (start, end) of what the policy wrote; by default, all of it."""
    turns = tuple(Turn(start, end, 0) for start, end in turns or [(0, len(token_ids))])
    logprobs = torch.full([sum(turn.end - turn.start for turn in turns)], -1.0)
    return Trajectory(PROMPT_IDS, list(token_ids), turns, "finished", "", logprobs, logprobs, logprobs, reward=reward)


def group_of(members):
    """Of rewards, or of trajectories."""
    trajectories = [member if isinstance(member, Trajectory) else trajectory_of(member) for member in members]
    return Group(EncodedRow(Example(PROMPT_IDS, []), Row("prompt", "prompts", "")), trajectories)


def sampler_for(policy):
    """It can read with the policy, but not sample."""
    return Sampler(policy, None, None, Sampling(8), DistributedContext(), seed=0)


def online_settings(name, **settings):
    required = {"model": "", "data": "", "output": "", "reward": "length", "max_new_tokens": 8}
    return ALGORITHMS[name].parse(required | settings, name)


def recipe_algorithm(recipe, policy, **settings):
    """`recipe` is a settings class."""
    parsed = recipe.parse({"model": "", "data": "", "output": "", "max_new_tokens": 8} | settings, "the recipe")
    return parsed.algorithm_class(sampler_for(policy), parsed, parsed.bind_functions())


def online_algorithm(name, policy, **settings):
    parsed = online_settings(name, **settings)
    return import_ours(parsed.algorithm_class)(sampler_for(policy), parsed, parsed.bind_functions())
