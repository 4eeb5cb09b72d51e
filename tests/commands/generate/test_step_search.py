import random
from statistics import fmean

import pytest
import tiny
from step_server import finds_bad
from tokenizers import AddedToken

import rewardkit as rk
from rewardkit.commands.generate.sampling import Sampler
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.core.types import Span
from rewardkit.engine.distributed.processes import SingleProcess
from rewardkit.generation.generator import Completion
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.rollouts.search import growing

PROMPTS = [{"prompt": f"Q{n}"} for n in range(40)]
STEPS = 5


@pytest.fixture
def generate(models, tmp_path):
    def run(name="out", **settings):
        usual = {"model": models.get(), "data": PROMPTS, "max_new_tokens": 64}
        return rk.generate(output=tmp_path / f"{name}.jsonl", **usual | settings)

    return run


@pytest.fixture
def coin(monkeypatch):
    """A model that writes five steps, each of them good or bad by a coin."""
    tokenizer = tiny.tokenizer()

    def complete(begun, seed, limit):
        rng = random.Random(seed)
        text = begun
        while text.count(".") < STEPS:
            text += rng.choice(["good", "bad"]) + ("." if text.count(".") == STEPS - 1 else ".\n\n")
        ids = tokenizer(text.removeprefix(begun) + "<end>")["input_ids"]
        return Completion(ids[:limit], finished=len(ids) <= limit)

    def generate(self, requests, sampling):
        begun = [tokenizer.decode(request.prompt).rpartition("assistant\n")[2] for request in requests]
        assert all(not text or text.endswith(".\n\n") for text in begun)
        return [
            [complete(prefix, seed, request.limited(sampling).max_new_tokens) for seed in request.seeds()]
            for prefix, request in zip(begun, requests, strict=True)
        ]

    monkeypatch.setattr(LocalGenerator, "generate", generate)


def all_good(sample):
    return float("bad" not in sample.response)


def test_a_search_finds_what_as_many_whole_samples_do_not(generate, coin):
    many = [{"prompt": f"Q{n}"} for n in range(200)]
    searched = generate(data=many, reward=all_good, search=True, branches=4)
    sampled = generate("best", data=many, reward=all_good, group_size=4, write="best")
    assert searched.mean == pytest.approx((1 - 0.5**4) ** STEPS, abs=0.09)
    assert fmean(row["score"] for row in sampled.items) == pytest.approx(1 - (1 - 0.5**STEPS) ** 4, abs=0.07)
    assert all(row["responses"][0].count(".") == STEPS and row["finished"] == [True] for row in searched.items)


def test_a_step_judge_guides_the_beam_and_is_asked_about_each_text_once(generate, coin, serve):
    server = serve(finds_bad)
    spec = server.spec(type="step-judge", samples=1)
    result = generate(data=PROMPTS[:2], reward=spec, search=True, group_size=2, branches=8)
    assert [row["responses"] for row in result.items] == [["\n\n".join(["good."] * STEPS)] * 2] * 2
    assert len(server.prompts) == len(set(server.prompts)) == 2 * STEPS * 2


def test_the_newest_step_breaks_ties_and_a_blind_or_failing_reward_is_shown(generate, coin):
    class Flat(rk.Reward):
        def score(self, samples):
            return [rk.Score(0, spans=[Span(0, 1, sample.response.endswith("good."))]) for sample in samples]

    usual = {"data": PROMPTS[:3], "search": True, "branches": 16}
    assert not any("bad" in row["responses"][0] for row in generate(reward=Flat(), **usual).items)
    blind = generate("blind", reward=lambda sample: 0, **usual)
    assert blind.notes["steps chosen blindly, as all candidates tied"]["count"] == 3 * STEPS
    failing = generate("failing", reward=lambda sample: None if "bad" in sample.response else -5, **usual)
    assert (failing.mean, failing.unscored) == (-5, 0)
    assert failing.notes["candidate steps not scored, and ranked last"]["count"] == 3 * STEPS


def test_a_comparator_can_guide_a_search(generate, coin):
    class Better(rk.Comparator):
        def compare(self, pairs):
            return [rk.Verdict(0.5 + (b.response.count("bad") - a.response.count("bad")) / 10) for a, b in pairs]

    result = generate(data=PROMPTS[:2], reward=Better(), search=True, group_size=2, branches=8)
    assert not any("bad" in text for row in result.items for text in row["responses"])
    assert [row["scores"] for row in result.items] == [[0.5, 0.5]] * 2


@pytest.mark.parametrize("options", [{}, {"family": "gpt2", "template": None}])
def test_a_real_search_keeps_its_limits_and_depends_on_no_batch(generate, models, monkeypatch, options):
    monkeypatch.setattr(growing, "STRIDE", 5)
    seen = []
    original = LocalGenerator.generate

    def spy(self, requests, sampling):
        seen.extend(len(request.prompt) + request.limited(sampling).max_new_tokens for request in requests)
        return original(self, requests, sampling)

    monkeypatch.setattr(LocalGenerator, "generate", spy)
    usual = {"model": models.get(**options), "data": [*PROMPTS[:2], {"prompt": " cat" * 40}], "reward": tiny.vowels}
    usual |= {"max_new_tokens": 14, "max_length": 32, "group_size": 2}
    searching = {"search": True, "branches": 3, "separator": "[ a-f]"}
    together, apart = (generate(f"by{n}", batch_size=n, **usual, **searching) for n in (3, 1))
    assert together.items == apart.items
    assert max(seen) == 32
    for row in together.items:
        assert row["scores"] == [tiny.vowels(rk.Sample("", text)) for text in row["responses"]]
    assert together.replies == 6 and together.cut_off
    usual |= {"data": PROMPTS[:24]}
    searching |= {"separator": "[b-d]"}  # the reward does not read a separator at the end, so it must be no vowel
    assert generate("many", **usual, **searching).mean > generate("plain", **usual).mean + 0.3


def test_a_prefix_has_the_tokens_that_it_has_in_the_whole_response(models):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([AddedToken("\n\n"), AddedToken("\n\nc")])
    settings = {"model": models.get(), "tokenizer": tokenizer, "data": [], "output": "-", "max_new_tokens": 8}
    sampler = Sampler(GenerateSettings(**settings), SingleProcess())
    row = rk.Sample("Q", "")
    for text, begun in (("é\n\nb", "é\n\n"), ("a\n\né", "a\n\n"), ("a\n\nc", "a"), ("<end>\n\nb", "<end>\n\n")):
        ids = sampler.without_tail(row, [], sampler.ids(row, text), 1)
        assert tokenizer.decode(ids) == begun
        assert not set(ids) & set(sampler.renderer.stop_ids)


@pytest.fixture
def vote(generate, serve):
    """On a server that gives these responses, each with its score after a bar."""

    def run(texts, name="out", **settings):
        responses = iter(texts)
        server = serve(lambda prompt: next(responses))
        usual = {"model": "m", "generator": "openai", "base_url": f"{server.url}/v1", "concurrency": 1}
        usual |= {"data": [{"prompt": "Q", "answer": "gold"}], "group_size": len(texts), "write": "vote"}
        return generate(name, **usual | {"reward": given_score} | settings)

    return run


def given_score(sample):
    score, bar, _ = sample.response.partition("|")
    return None if score == "?" else float(score if bar else 9)


def test_a_weighted_vote_is_neither_the_best_response_nor_the_majority(vote):
    answers = [(0.9, "1"), (0.5, "2,000"), (0.7, "2000.0"), (0.1, "3"), (0.1, "3"), (0.1, "3"), ("?", "1")]
    texts = [f"{score}| \\boxed{{{answer}}}" for score, answer in answers]
    [row] = vote(texts).items
    assert (row["response"], row["score"], row["voted_answer"], row["answer"]) == (texts[2], 0.7, "2000", "gold")
    assert row["vote_share"] == pytest.approx(1.2 / 2.4)
    assert vote(texts, "equal", vote_weight="equal").items[0]["voted_answer"] == "3"
    assert vote(texts, "unscored", reward=None).items[0]["vote_share"] == pytest.approx(3 / 7)


def test_a_response_with_no_vote_is_counted_and_a_negative_score_is_refused(vote, tmp_path):
    truncated = 200, {"choices": [{"message": {"content": r"9| \boxed{5}"}, "finish_reason": "length"}]}
    result = vote(
        [
            truncated,
            "I am sorry, but I cannot work this out.\n\nPlease ask someone else.",
            r"1| \boxed{6}",
            r"1| \boxed{7}",
        ]
    )
    assert result.items[0]["voted_answer"] == "6"
    assert [note["count"] for note in result.notes.values()] == [1, 1, 1]
    texts = [r"-1| \boxed{1}", r"-1| \boxed{1}", r"0| \boxed{2}", r"-900| \boxed{2}"]
    with pytest.raises(rk.InputError, match="--vote-weight sigmoid"):
        vote(texts, "negative")
    [row] = vote(["never asked"] * 4, "negative", vote_weight="sigmoid").items
    assert (row["voted_answer"], row["vote_share"]) == ("1", pytest.approx(0.5379 / 1.0379, abs=1e-4))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"search": True}, "needs a `reward`"),
        ({"branches": 2}, "no effect without `search`"),
        ({"search": True, "reward": "length", "separator": "a*"}, "between any two characters"),
        (
            {"search": True, "reward": "length", "generator": "openai", "base_url": "http://127.0.0.1:1"},
            "continues a partial response",
        ),
        ({"write": "vote"}, "at least 2"),
        ({"write": "vote", "group_size": 2, "vote_weight": "equal"}, "`vote_weight` has no effect"),
    ],
)
def test_settings_that_cannot_work_are_refused(generate, settings, message):
    with pytest.raises(rk.InputError, match=message):
        generate(**settings)
