"""SPARK's tasks against the verifier, and that one model learns to solve and to judge."""

from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import guided_jobs
import jobs
import numpy as np
import pytest
import tiny
import torch
import transformers
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

import rewardkit as rk
from rewardkit.core.loading.imports import import_source
from rewardkit.extend import EncodedRow, Example, Group, Row, Trajectory

RECIPE = jobs.RECIPE_FOLDER / "spark_coevolve.py"
TEMPLATES = {
    "single_template": "{prompt} {response} ?",
    "pair_template": "{prompt} {response_a} or {response_b}",
    "correct_template": "{response} not {prompt}",
}


def derived(answers, repeats):
    """The right answer is 4. None stands for a truncated response."""
    recipe = import_source(str(RECIPE))
    algorithm = object.__new__(recipe.Coevolving)
    algorithm.settings = SimpleNamespace(single_probability=0.3, answer_pattern=r"\\boxed\{.*\}", **TEMPLATES)
    none = torch.empty(0)
    members = [
        Trajectory(
            [],
            [],
            (),
            "finished" if answer else "truncated",
            rf"so \boxed{{{answer}}}",
            none,
            none,
            none,
            score=rk.Score(answer == 4),
        )
        for answer in answers
    ]
    group = Group(EncodedRow(Example([], []), Row("prompt", "prompts", "Q", reference="4")), members)
    random = np.random.default_rng(0)
    return Counter(task for _ in range(repeats) for task in algorithm.derive_tasks(group, random))


def test_labels_match_the_verifier_and_are_balanced():
    expected = {
        ("judge", r"Q \boxed{4} ?", "yes"): 0.15,
        ("judge", r"Q \boxed{5} ?", "no"): 0.15,
        ("judge", r"Q \boxed{4} or \boxed{5}", "a"): 0.35,
        ("judge", r"Q \boxed{5} or \boxed{4}", "b"): 0.35,
        ("correct", r"so \boxed{5} not Q", None): 0.5,
        ("correct", r"\boxed{5} not Q", None): 0.5,
    }
    counts = derived([5, 4, 5, 5, None], 2000)
    assert {task: count / 2000 for task, count in counts.items()} == pytest.approx(expected, abs=0.035)


def test_a_group_of_one_class_gives_one_response_to_judge():
    assert derived([4, 4], 20) == {("judge", r"Q \boxed{4} ?", "yes"): 20}
    assert derived([5, 5], 20)["judge", r"Q \boxed{5} ?", "no"] == 20
    assert not derived([None, None], 1)


@pytest.mark.parametrize(
    ("response", "value"),
    [("[[no]], rather [[Yes]]", 1), ("[[yes]] or [[no]]", 0), ("yes", 0), ("<think>[[yes]]</think> Unsure.", 0)],
)
def test_only_the_last_verdict_counts(response, value):
    assert import_source(str(RECIPE)).verdict(rk.Sample("Q", response, "yes")) == value


def test_a_reward_that_is_no_verdict_is_refused(models, tmp_path):
    settings = {"model": models.get(), "data": guided_jobs.rows(2), "max_new_tokens": 2, "report_samples": 0}
    with pytest.raises(rk.InputError, match="0 or 1"):
        rk.align(f"{RECIPE}:Spark", output=tmp_path, reward=lambda _: 0.5, **settings)


@pytest.mark.slow
def test_it_learns_to_solve_and_to_judge_and_opens_as_a_judge(tmp_path):
    """A response is one word, and the right one is 4. The policy begins by guessing, in each task's form."""
    words = ["<eos>", "<unk>", "?", "or", "not", "Q", "4", "5", "[[yes]]", "[[no]]", "[[A]]", "[[B]]"]
    inner = Tokenizer(WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>", unk_token="<unk>")
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }} {{ '<eos> ' * (m.role == 'assistant') }}{% endfor %}"
    )
    choices = {"Q": "4 5", "5 not Q": "4 5", "Q 4 or 5": "[[A]] [[B]]", "Q 5 or 4": "[[A]] [[B]]"}
    choices |= dict.fromkeys(["Q 4 ?", "Q 5 ?"], "[[yes]] [[no]]")
    guesses = [{"prompt": prompt, "response": word} for prompt, both in choices.items() for word in both.split()]
    usual = {"report_samples": 0, "eval_fraction": 0}
    start = {"model": tiny.model("llama", tokenizer), "tokenizer": tokenizer, "batch_size": 12, "learning_rate": 0.02}
    rk.align("sft", data=guesses, output=tmp_path / "start", epochs=25, **start, **usual)
    settings = {"model": tmp_path / "start", "data": [{"prompt": "Q"}] * 8, "max_new_tokens": 2, **TEMPLATES}
    settings |= {"reward": lambda sample: float(sample.answer == "4"), "max_steps": 24, "learning_rate": 0.002}
    run = rk.align(f"{RECIPE}:Spark", output=tmp_path / "run", batch_size=8, **settings, **usual)
    for key, first in (("reward", 0), ("task/judge/reward", 1)):
        assert run.metrics[first][key] < 0.75 < 0.85 < fmean(line[key] for line in run.metrics[-6:]), key
    judge = {"type": "judge", "model": run.output, "criteria": ["?"], "template": "{prompt} {response} {criterion}"}
    judge |= {"max_new_tokens": 2}
    assert rk.load(judge)(["Q"], ["4"]) == [1]
    pairs = [{"prompt": f"R{number}", "chosen": "4", "rejected": "5"} for number in range(8)]
    assert rk.evaluate(reward=judge, data=pairs).summary["pairs"] == 8
    assert rk.audit(reward=judge, data=pairs).summary["reward"]["usage"]["calls"] > 8
