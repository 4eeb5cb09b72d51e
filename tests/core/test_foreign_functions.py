"""Reward functions with TRL's or verl's signature."""

import pytest
from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward

import rewardkit as rk

QUESTION = [{"role": "user", "content": "What is 2+2?"}]


def values(reward, *samples):
    return [score.value for score in rk.load(reward).score(samples)]


def test_trls_own_functions_score_a_file():
    responses = ["<think>hm</think> $\\boxed{4}$", "$\\boxed{5}$"]
    rows = [{"prompt": QUESTION, "response": response, "solution": "$4$"} for response in responses]
    assert [row["score"] for row in rk.score([accuracy_reward, think_format_reward], rows).items] == [2, 0]
    assert [row["score"] for row in rk.score("trl.rewards:think_format_reward", rows).items] == [1, 0]


def test_a_completion_is_text_after_text_and_messages_after_messages():
    def kinds(completions, **kwargs):
        return [isinstance(completion, list) for completion in completions]

    assert values(kinds, rk.Sample("Q", "A"), rk.Sample(QUESTION, "A")) == [0, 1]


def test_a_function_gets_only_what_it_takes_with_the_specs_options():
    async def matches(completions, ground_truth, bonus=0):
        return [bonus + (text == truth) for text, truth in zip(completions, ground_truth, strict=True)]

    rows = [{"prompt": "Q", "response": text, "ground_truth": "4", "other": 1} for text in "45"]
    assert [row["score"] for row in rk.score(rk.load(matches, bonus=2), rows).items] == [3, 2]


def test_none_is_left_out_of_a_sum_but_a_failure_is_not():
    def for_sums(completions, task, **kwargs):
        return [int(text) if name == "sum" else None for text, name in zip(completions, task, strict=True)]

    def for_words(completions, task, **kwargs):
        return [10 if name == "word" else None for name in task]

    rows = [("3", "sum"), ("x", "word"), ("x", "neither"), ("x", "sum")]
    samples = [rk.Sample("Q", text, meta={"task": task}) for text, task in rows]
    scores = rk.load([for_sums, for_words]).score(samples)
    assert [(score.value, score.response_fault) for score in scores] == [
        (3, False),
        (10, False),
        (None, False),
        (None, True),
    ]


def test_what_a_function_needs_and_cannot_get_is_named_and_not_blamed_on_the_response():
    overlong = get_soft_overlong_punishment(4, 2)
    assert values(overlong, rk.Sample("Q", "A", token_ids=[1, 2, 3])) == [-0.5]
    with pytest.raises(rk.InputError, match=r"needs `completion_ids`.*sampled in training"):
        values(overlong, rk.Sample("Q", "A"))
    with pytest.raises(rk.InputError, match=r"needs `solution`\. Add a column"):
        values(accuracy_reward, rk.Sample(QUESTION, "A"))
    with pytest.raises(rk.InputError, match="needs `trainer_state`"):
        rk.load(lambda completions, trainer_state, **kwargs: [])


def test_a_function_of_one_sample_stays_one():
    assert values(lambda completions: len(completions.response), rk.Sample("Q", "abc")) == [3]
    assert values(lambda sample, **options: len(sample.response), rk.Sample("Q", "abc")) == [3]


def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    is_right = solution_str == ground_truth
    return {"score": is_right * extra_info["worth"] * (data_source == "sums"), "acc": is_right, "pred": solution_str}


def compute_scores(data_sources, solution_strs, ground_truths, extra_infos):
    return list(map(compute_score, data_sources, solution_strs, ground_truths, extra_infos))


@pytest.mark.parametrize("function", [compute_score, compute_scores])
def test_verls_functions_read_verls_columns(function):
    row = {"prompt": QUESTION, "data_source": "sums", "reward_model": {"ground_truth": "4"}, "extra_info": {"worth": 2}}
    items = rk.score(function, [row | {"response": text} for text in "45"]).items
    assert [(item["score"], item["score_parts"]) for item in items] == [(2, {"acc": 1}), (0, {"acc": 0})]


def test_a_verl_function_that_reads_a_missing_ground_truth_is_refused():
    def is_short(data_source, solution_str, ground_truth, extra_info=None):
        return len(solution_str) < 3

    rows = [{"prompt": "2+2?", "response": "4", "answer": "4", "data_source": "sums", "worth": 1}]
    for function in (compute_score, compute_scores):
        with pytest.raises(rk.InputError, match="--columns reference=NAME"):
            rk.score(function, rows)
        assert rk.score(function, rows, columns={"reference": "answer"}).items[0]["score"] == 1
    assert rk.score(is_short, rows).items[0]["score"] == 1
