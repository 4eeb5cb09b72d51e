"""For recipes that learn from right and wrong answers."""

from dataclasses import replace
from statistics import fmean

import tiny
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from trajectories import group_of, sampler_for, trajectory_of

import rewardkit as rk
from rewardkit.core.loading.imports import imported
from rewardkit.engine.models.loading.language_model import renderer_for
from rewardkit.engine.models.loading.source import ModelSource


def is_even(sample):
    """A verifier that passes about half of any model's responses."""
    return float(len(sample.response) % 2 == 0)


def says_a(sample):
    """A verifier that a random model seldom passes at first."""
    return float("a" in sample.response)


_QUICK = {"data": tiny.pairs(16), "max_new_tokens": 3, "eval_fraction": 0, "report_samples": 0, "save_every": 0}
BRIEF = {**_QUICK, "reward": is_even, "batch_size": 16, "learning_rate": 0.01}
LEARNING = {**_QUICK, "reward": says_a, "batch_size": 8, "learning_rate": 0.005, "max_steps": 16}


def terse_model(models):
    """A random model that often stops. Its words are mostly whole ones, so its text encodes as it was sampled."""
    folder = models.folder / "terse"
    if not folder.exists():
        vocabulary = tiny.tokenizer()
        ids = {"vocab_size": len(vocabulary), "bos_token_id": 0, "eos_token_id": 1, "initializer_range": 0.1}
        torch.manual_seed(0)
        model = transformers.PhiForCausalLM(transformers.PhiConfig(**tiny.SIZE | ids))
        with torch.no_grad():
            model.lm_head.bias[vocabulary.encode(" " + " ".join(tiny.WORDS))] = 6
            model.lm_head.bias[vocabulary.encode("<end>")] = 8
        model.save_pretrained(folder)
        vocabulary.save_pretrained(folder)
    return str(folder)


def scored(rewards, responses=None):
    """A group whose scores are its rewards."""
    trajectories = map(trajectory_of, rewards, responses or [(8, 9)] * len(rewards))
    return group_of([replace(trajectory, score=rk.Score(trajectory.reward)) for trajectory in trajectories])


def algorithm_of(settings_class, model, **settings):
    required = {"model": model, "data": "", "output": "", "reward": "length", "max_new_tokens": 8}
    parsed = settings_class.parse(required | settings, "the recipe")
    sampler = replace(sampler_for(tiny.policy(model)), renderer=renderer_for(ModelSource(model), 64, True))
    return imported(parsed.algorithm_class)(sampler, parsed, parsed.bind_functions())


def readable_back(renderer, groups, values):
    """(sample, value) for the responses whose text a reward would encode as the very tokens that were sampled."""
    pairs = zip((sample for group in groups for sample in group.samples()), values, strict=True)
    return [
        (sample, value)
        for sample, value in pairs
        if renderer.encode(sample.prompt, [sample.response], {}).responses == [sample.token_ids]
    ]


def assert_learnt(run):
    rewards = [line["reward"] for line in tiny.read_jsonl(run.output / "metrics.jsonl") if "reward" in line]
    assert fmean(rewards[-3:]) > rewards[0] + 0.3


def assert_opens_in_eval_and_audit(folder):
    rows = [row | {"prompt": f"new {row['prompt']}"} for row in tiny.pairs(8)]
    assert 0 <= rk.evaluate(str(folder), rows).score <= 1
    assert rk.audit(str(folder), rows, only="flattery").findings


def step_checker(parent):
    """A random model whose words are whole checks of a solution of one step, so that some answers can be read."""
    folder = parent / "step-checker"
    if not folder.exists():
        verdicts = ("right", "wrong")
        checks = [f"[[step 1: {step}]] [[answer: {final}]]" for step in verdicts for final in verdicts]
        inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(["?", "</s>", *checks])}, "?"))
        inner.pre_tokenizer = pre_tokenizers.Split("\n", "removed")
        vocabulary = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
        tiny.model("llama", vocabulary).save_pretrained(folder)
        vocabulary.save_pretrained(folder)
    return str(folder)
