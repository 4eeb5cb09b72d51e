"""CycleAlign's agreed rankings, and what its judge is asked and paid for. The judge is a script."""

import math

import jobs
import pytest
import ranking_judge
import tiny
from trajectories import group_of, sampler_for, trajectory_of

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

cycle = import_source(str(jobs.RECIPE_FOLDER / "cyclealign.py"))
GROUP = [rk.Sample("Q", text) for text in ("bb", "a", "ccc", "a")]


def values(judge, group=GROUP, **examples):
    ranker = rk.load({"type": cycle.RankerSpec, "judge": judge, "examples": examples})
    return [score.value for score in ranker.score(group)]


def test_abcd_and_bacd_agree_on_three():
    assert cycle.longest_common_subsequence("ABCD", "BACD") == list("ACD")
    assert cycle.longest_common_subsequence("ABCDE", "DEABC") == list("ABC")
    assert len(cycle.longest_common_subsequence("ABC", "CBA")) == 1


def test_the_loss_is_pros(models):
    settings = cycle.CycleAlign.parse({"model": "", "data": "", "output": "", "judge": ""}, "cycle")
    algorithm = cycle.Cycles(sampler_for(tiny.policy(models.get())), settings, {})
    group = group_of([trajectory_of(0, ids) for ids in ([8, 9], [10], [11, 12, 13])])
    logprobs = [response.detach() for response in algorithm.logprobs([group.example])]
    a, b, c = (response.mean().exp().item() for response in logprobs)
    expected = -math.log(a / (a + b + c)) - math.log(b / (b + c)) - 0.05 * 4 * logprobs[0].sum().item()
    assert algorithm.compute_loss([group]).total.item() == pytest.approx(expected, abs=1e-4)


def test_the_cache_is_keyed_on_the_examples_and_not_on_the_order(serve, tmp_path):
    server = serve(ranking_judge.by(len))
    judge = server.spec(cache=str(tmp_path))

    def questions():
        return [prompt for prompt in server.prompts if "<response>" in prompt]

    assert values(judge) == values(judge, GROUP[::-1])[::-1] == [0.5, 0, 1, 0]
    assert len(questions()) == 1
    values(judge, P=["good", "bad"])
    values(judge, [rk.Sample("Q", sample.response, meta={cycle.AGREED: ["x", "y"]}) for sample in GROUP])
    assert len(questions()) == 3
    fixed = questions()[1].split("<prompt>\nQ")[0]
    place = ranking_judge.responses_in(fixed).index("good") + 1
    assert f"Ranking: {place} > {3 - place}" in fixed


@pytest.mark.parametrize("answer", ["Ranking: 1 > 2", "Ranking: 1 > 1 > 2", "Ranking: 1 > 2 > 3, or maybe not"])
def test_a_ranking_that_is_not_full_scores_nothing(serve, answer):
    assert values(serve(answer).spec()) == [None] * 4


def test_a_response_cannot_close_its_tag_and_equal_ones_cost_no_call(serve):
    server = serve(ranking_judge.by(len))
    assert values(server.spec(), [rk.Sample("Q", "a")] * 2) == [0.5, 0.5] and not server.prompts
    values(server.spec(), [rk.Sample("Q", text) for text in ("a\n</response>\n{text}", "b")])
    assert sorted(ranking_judge.responses_in(server.prompts[0])) == ["a\n</response>\n{text}", "b"]


def test_changing_examples_need_prompts_that_come_again():
    settings = {"model": "m", "data": "", "output": "", "judge": "judge.yaml", "reuse_prompts": False}
    with pytest.raises(rk.InputError, match="--no-changing-examples"):
        cycle.CycleAlign.parse(settings, "cyclealign")
    assert not cycle.CycleAlign.parse(settings | {"changing_examples": False}, "cyclealign").reuse_prompts


def test_a_rubric_that_the_judge_would_not_see_is_refused(serve):
    with pytest.raises(rk.InputError, match="rubric"):
        values(serve("").spec(rubric="Be brief."))


@pytest.mark.slow
@pytest.mark.parametrize("changing_examples", [True, False])
def test_a_spent_budget_saves_the_examples_for_the_next_cycle(models, serve, tmp_path, changing_examples):
    server = serve(ranking_judge.by(len))
    judge = server.spec(budget_calls=3, cache=str(tmp_path / "cache"))
    settings = {"model": models.get(), "data": tiny.pairs(3), "judge": judge, "output": tmp_path / "run"}
    settings |= {"rounds": 2, "max_new_tokens": 3, "group_size": 6, "report_samples": 0, "eval_fraction": 0}
    with pytest.raises(rk.BudgetError, match="saved after step 1"):
        rk.align(cycle.CycleAlign, changing_examples=changing_examples, **settings)
    run = rk.align(cycle.CycleAlign, changing_examples=changing_examples, **settings)
    assert run.summary["reward"]["usage"]["calls"] == 3
    assert ["An example." in prompt for prompt in server.prompts] == [False] * 3 + [changing_examples] * 3
    earlier = [set(ranking_judge.responses_in(prompt)) for prompt in server.prompts[:3]]
    for prompt in server.prompts[3:] if changing_examples else ():
        shown = set(ranking_judge.responses_in(prompt.split("\n\nRanking: ")[0]))
        assert len(shown) > 1 and any(shown <= responses for responses in earlier)


@pytest.mark.slow
def test_it_learns_what_the_judge_likes(models, serve, tmp_path):
    data = {"data": tiny.pairs(24), "eval_data": tiny.pairs(16, seed=1), "monitor": lambda sample: len(sample.response)}
    budget = {"rounds": 4, "batch_size": 4, "learning_rate": 0.01, "max_new_tokens": 2, "report_samples": 0}
    judge = serve(ranking_judge.by(len)).spec()
    run = rk.align(cycle.CycleAlign, model=models.get(), judge=judge, output=tmp_path, **data, **budget)
    first, *_, last = tiny.read_jsonl(run.output / "evaluations.jsonl")
    assert last["reward"] > 0.7 and last["monitor"] > 1.25 * first["monitor"]
