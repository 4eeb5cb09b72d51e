"""A long text costs what is kept of it, and gives the tokens that tokenising all of it would."""

import random

import pytest
import tiny
from data_files import assistant, reader, user

import rewardkit as rk
from rewardkit.engine.tokens.examples import encode_rows
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.rendering import EncoderRenderer, ScorerRenderer
from rewardkit.preference import limits
from rewardkit.preference.drop_counts import DropCounts

DROPS_REASONING = tiny.CHAT.replace("m.content", "m.content.split('</think>')[-1]")
RENDERERS = {
    "scorer": lambda: ScorerRenderer(tiny.tokenizer(adds_bos=True), 40, True, None),
    "raw text": lambda: ScorerRenderer(tiny.tokenizer(), 40, False, None),
    "drops reasoning": lambda: ScorerRenderer(tiny.tokenizer(DROPS_REASONING), 40, True, None),
    "policy": lambda: PolicyRenderer(tiny.tokenizer(), 40, True, [tiny.tokenizer().eos_token_id]),
    "pair": lambda: EncoderRenderer(tiny.tokenizer(encoder=True), 40, "pair"),
    "joined": lambda: EncoderRenderer(tiny.tokenizer(encoder=True), 40, "joined"),
}


def words(count, seed):
    return " ".join(random.Random(seed).choices([*tiny.WORDS, "<end>", "123", "é\n"], k=count))


@pytest.mark.parametrize("name", RENDERERS)
def test_abridging_changes_no_token_that_is_kept(name):
    renderer = RENDERERS[name]()
    long = words(2000, 0)
    for prompt in ("Q", words(2000, 1), [user(long), assistant("A"), user("More")]):
        for responses in (
            [long, "short"],
            [f"{long}</think>{words(2000, 2)}", " " * 9000 + long],
            [[assistant("First"), user(long), assistant("Then")]],
        ):
            assert renderer.encode(prompt, responses, {}) == renderer.fit(renderer.render(prompt, responses, {}))


@pytest.mark.parametrize("name", RENDERERS)
def test_only_the_ends_of_a_long_text_are_tokenised(name, monkeypatch):
    renderer = RENDERERS[name]()
    monkeypatch.setattr(limits, "MAX_TEXT_BYTES", 5000)
    long = " ".join(tiny.WORDS) * 2000
    assert renderer.encode(long, [long], {}).tokens == 40
    with pytest.raises(rk.InputError, match="too large to tokenise"):
        renderer.render(long, [long], {})


@pytest.mark.parametrize("name", RENDERERS)
def test_a_lists_pairs_get_the_tokens_that_each_would_get_alone(name):
    renderer = RENDERERS[name]()
    responses = ["", " cat", "t sits", "a</think>b", words(900, 0), [assistant("A"), user("B"), assistant("C")]]
    data = [{"prompt": prompt, "ranked": responses} for prompt in ("the ca", "dog")]
    pairs = [pair for row in reader(data).rows(data) for pair in row.pairs()]
    examples = [unit.example for unit in encode_rows(pairs, renderer, DropCounts(), for_testing=True)]
    assert examples == [renderer.fit(renderer.render(pair.prompt, pair.responses, pair.meta)) for pair in pairs]


def test_long_lists_are_scored_a_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BATCH_RESPONSES", 20)
    sizes = []

    class Counting(rk.Reward):
        def score(self, samples):
            sizes.append(len(samples))
            return [rk.Score(len(sample.response)) for sample in samples]

    rows = [{"prompt": f"Q{n}", "responses": ["a" * size for size in range(1, 11)]} for n in range(5)]
    assert [row["scores"] for row in rk.score(Counting(), rows).items] == [list(range(1, 11))] * 5
    assert sizes == [20, 20, 10]
