import pytest
import real_templates
import scripted_judge
import tiny

import rewardkit as rk
from rewardkit.core.types import as_messages
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.generation.from_text import FromText
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.judges.calls.cache import key_of


class Scripted(Generator):
    """Writes its `parts` in turn. A part that is a list is sampled as those pieces, each encoded alone."""

    def __init__(self, renderer, parts):
        self.renderer = renderer
        self.parts = iter(parts)
        self.requests = []

    def encode(self, pieces):
        return [id for piece in pieces for id in self.renderer.tokenizer.encode(piece, add_special_tokens=False)]

    def generate(self, requests, sampling):
        [request] = requests
        self.requests.append(request)
        part = next(self.parts)
        whole = [*self.encode([part] if isinstance(part, str) else part), self.renderer.stop_ids[0]]
        ids = whole[: request.limited(sampling).max_new_tokens]
        return [[Completion(ids, [-1.0] * len(ids), finished=ids == whole)]]


def forced(tokenizer, parts, k, limit=200):
    renderer = PolicyRenderer(tokenizer, 1024, True, [tokenizer.eos_token_id])
    inner = Scripted(renderer, parts)
    request = Request([], 1, (0,), as_messages("Q", "user"), continuations=("Wait,",) * k)
    [[completion]] = FromText(inner, renderer).generate([request], Sampling(limit))
    return completion, inner


@pytest.mark.parametrize(
    ("template", "opening", "closing"),
    [
        ("qwen3", "<think>", "</think>"),
        ("deepseek_r1_distill", "", "</think>"),  # its prompt opens the reasoning
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("llama3", "<think>", "</think>"),  # the tags are plain text
    ],
)
def test_the_closing_mark_gives_way_to_the_word(template, opening, closing):
    parts = [f"{opening}maybe [[A]].{closing}[[A]]", f" no\n{closing}[[A]]", f" B{closing}[[B]]"]
    completion, inner = forced(real_templates.tokenizer(template), parts, k=2)
    sample = rk.Sample("", completion.text)
    assert (sample.reasoning.strip(), sample.answer) == ("maybe [[A]]. Wait, no\nWait, B", "[[B]]")
    assert completion.finished
    assert len({request.seed for request in inner.requests}) == 3


@pytest.mark.parametrize(("first", "text"), [("so [[A]] it is", "so Wait, [[B]]"), ("hm", "hm Wait, [[B]]")])
def test_without_tags_reasoning_ends_at_the_verdict_or_with_the_turn(first, text):
    assert forced(tiny.tokenizer(), [first, " [[B]]"], k=1)[0].text == text


def test_earlier_tokens_are_kept_as_they_were_sampled():
    completion, inner = forced(tiny.tokenizer(), [[*" good ", "[[A]]"], "[[B]]"], k=1)
    first, second = (request.prompt for request in inner.requests)
    kept = inner.encode([*" good ", "Wait,"])
    assert kept != inner.encode([" good Wait,"])
    assert second == first + kept
    assert completion.ids[: len(kept)] == kept
    assert completion.usage == (len(first) + len(second), 6 + 6 + 6)


def test_a_token_that_runs_into_the_mark_loses_only_the_mark():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([".</"])
    assert forced(tokenizer, ["<think>a.</think>A", "</think>B"], k=1)[0].text == "<think>a. Wait,</think>B"


@pytest.mark.parametrize(("limit", "calls"), [(4, 1), (12, 1), (16, 2)])
def test_all_parts_share_the_token_limit(limit, calls):
    completion, inner = forced(tiny.tokenizer(), ["123456[[A]]", "123456[[B]]"], k=1, limit=limit)
    assert not completion.finished
    assert (len(completion.ids), len(inner.requests)) == (limit, calls)


def test_no_reflections_is_the_plain_judge_with_its_cache_keys(models):
    def question_and_client(**options):
        judge = rk.load({"type": "judge", "model": models.get(), "max_new_tokens": 8, **options})
        return judge.questions_about([rk.Sample("Q", "R")])[0], judge.client

    question, client = question_and_client(reflections=0)
    sampling = {"max_new_tokens": 8, "temperature": 0.0, "alternatives": 0}
    plain_key = key_of([client.identity, sampling, 0, 0, question.messages, None])
    assert client._key(question) == plain_key
    others = [{"reflections": 1}, {"reflections": 2}, {"reflections": 1, "reflection_word": "Hm,"}]
    reflecting = [question_and_client(**options)[0] for options in others]
    assert len({plain_key, *map(client._key, reflecting)}) == 4
    assert reflecting[0].asked_again("?").continuations == ()


def test_a_server_is_refused():
    with scripted_judge.running(lambda _: "[[4]]") as server, pytest.raises(rk.InputError, match="own tokens"):
        server.judge(reflections=1)
