import math
import random
from functools import partial
from statistics import fmean

import pytest
import tiny
import transformers
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE

import rewardkit as rk
from rewardkit.alignment.online import ppo
from rewardkit.core.steps import split_steps
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.spans import last_tokens
from rewardkit.rollouts.step_rewards import Shaping, clip, delta, shaped

PROMPTS = [{"prompt": row["prompt"], "reference": 7} for row in tiny.pairs(24)]


def stated(sample):
    """Each step is its own score, as in "0.9 0.2". The value is the lowest."""
    spans = [rk.Span(a, b, float(sample.response[a:b])) for a, b in split_steps(sample.response.partition("#")[0], " ")]
    return rk.Score(min(span.reward for span in spans), spans=spans)


def letters(sample, scale=1):
    """Every character is a step, and the vowels are the right ones. The value tells nothing."""
    return rk.Score(0, spans=[rk.Span(n, n + 1, scale * (it in "aeiou")) for n, it in enumerate(sample.response)])


def scores(reward, responses, **shaping):
    return shaped(rk.load(reward), Shaping(**shaping)).score_groups([[rk.Sample("Q", it, 7) for it in responses]])[0]


def steps(score):
    return [span.reward for span in score.spans]


@pytest.fixture
def align(models, tmp_path):
    def run(name="run", algorithm="ppo", **settings):
        usual = {"model": models.get(), "data": PROMPTS[:16], "reward": letters, "max_new_tokens": 4}
        settings = {**usual, "max_steps": 1, "batch_size": 4, "report_samples": 0, "learning_rate": 1e-3, **settings}
        return rk.align(algorithm, output=tmp_path / name, **settings)

    return run


def test_clip_and_delta_by_hand():
    assert clip([0.9, 0.2, 0.4], 0.5) == pytest.approx([0, -0.3, -0.1])
    assert delta([0.9, 0.2, 0.4, 0.7]) == pytest.approx([0.7, -0.2, 0.4, 0])
    assert (delta([0.9, 0.2]), delta([0.9]), delta([])) == ([0.9, 0], [0], [])
    assert steps(*scores(stated, ["0.9 0.2 0.4 0.1"], threshold=0.5)) == pytest.approx([0.3, -0.2, -0.1, 0])


def test_further_steps_earn_nothing():
    rng = random.Random(0)
    for _ in range(50):
        first, *rest = (f"{rng.random():.2f}" for _ in range(rng.randint(1, 6)))
        responses = [" ".join([first, *padding, *rest]) for padding in ([], ["0.99"] * 3)]
        plain, padded = (sum(steps(it)) for it in scores(stated, responses, clips=False, takes_deltas=False))
        assert padded == pytest.approx(plain + 2.97)
        plain, padded = (sum(steps(it)) for it in scores(stated, responses, threshold=0.5))
        assert padded <= plain + 1e-12 <= 2e-12


def test_the_threshold_is_the_mean_of_a_groups_own_steps():
    groups = [
        [rk.Sample("Q", it) for it in group] for group in (["0.2 0.4", "0.9", "oops"], ["10 30"], ["0.1 0.1 0.1"])
    ]
    first, second, equal = shaped(rk.load(stated), Shaping(takes_deltas=False)).score_groups(groups)
    assert steps(first[0]) == pytest.approx([-0.3, -0.1])
    assert (steps(first[1]), first[2].value, steps(*second), steps(*equal)) == ([0], None, [-10, 0], [0, 0, 0])


def test_members_of_a_sum_are_shaped_apart_and_before_their_weights():
    reward = rk.load({"type": "sum", "members": ["math", stated, stated], "weights": [1, 0.1, -2]})
    response = "0.2 0.4 0.9 #### 7"
    [score] = scores(reward, [response], threshold=0.5, weight=10)
    assert steps(score) == pytest.approx([-0.2, -0.1, 0, 4, 2, 0])
    assert score.value == pytest.approx(1 + 0.02 - 0.4) == reward(["Q"], [response], [7])[0]
    assert steps(*reward.score([rk.Sample("Q", response, 7)]))[:3] == pytest.approx([0.02, 0.04, 0.09])
    [score] = scores(reward, [response], threshold=0.5, replaces_value=True)
    assert (score.value, score.parts["stated#2/value"], score.parts["stated#2/mean_span"]) == (1, 0.2, 0.5)


def test_a_gate_passes_step_rewards_only_with_the_response():
    gate = {"type": "gate", "reward": 2 * rk.load(stated), "must_pass": ["math"], "otherwise": -5}
    passed, failed = scores(gate, ["0.2 0.9 #### 7", "0.2 0.9 #### 8"], threshold=0.5)
    assert steps(passed) == pytest.approx([-0.6, 0])
    assert (failed.value, steps(failed)) == (-5, [])


@pytest.mark.parametrize(
    "span",
    [rk.Span(0, 4, 1), rk.Span(2, 1, 1), rk.Span(-1, 1, 1), rk.Span(0, 1, math.nan), rk.Span(0, 1, None), (0, 1, 1)],
)
def test_a_bad_span_fails_its_response(span):
    [score] = scores(lambda sample: rk.Score(1, spans=[span]), ["abc"])
    assert score.value is None
    assert "within the response's 3 characters" in score.reason


def places(tokenizer, ids, ranges, prompt="Q"):
    renderer = PolicyRenderer(tokenizer, 64, True, [tokenizer.eos_token_id])
    decode = partial(renderer.decode, prompt, renderer.encode_prompt(prompt, {}, 8).prompt)
    return decode(ids), last_tokens([rk.Span(*it, 1) for it in ranges], ids, decode)


def test_spans_land_on_the_sampled_tokens():
    tokenizer = tiny.tokenizer()
    pieces = [tokenizer(it)["input_ids"] for it in (" ", "c", "at", " dog", "中", "😀", " red", "<end>")]
    assert [len(it) for it in pieces[3:]] == [1, 3, 4, 1, 1]
    assert len(tokenizer(" cat")["input_ids"]) == 1
    ids = [id for piece in pieces for id in piece]
    ends = [sum(map(len, pieces[: n + 1])) - 1 for n in range(7)]
    text, found = places(tokenizer, ids, [(1, 2), (0, 4), (0, 5), (5, 6), (8, 9), (9, 10), (0, 14), (0, 0), (4, 5)])
    assert text == " cat dog中😀 red"
    assert found == [ends[1], ends[2], ends[2], ends[3], ends[4], ends[5], ends[6], 0, ends[3]]
    assert places(tokenizer, ids[:-1], [(0, 14)])[1] == [ends[6]] == [len(ids) - 2]
    assert places(tokenizer, ids[-1:], [(0, 0)]) == ("", [0])


@pytest.mark.parametrize(
    ("template", "prompt", "lead"),
    [(tiny.CHAT, "a", ""), (None, "a", " "), (None, [{"role": "user", "content": "a"}], "")],
    ids=["chat", "continued", "turns-as-text"],
)
def test_spans_with_a_tokenizer_that_strips_blanks_and_falls_back_on_bytes(template, prompt, lead):
    words = ["</s>", "▁a", "▁b", "a", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(BPE({word: n for n, word in enumerate(words)}, [], byte_fallback=True))
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=template)
    ids = [1, *(4 + byte for byte in "中😀文é".encode()), 2, 0]
    text, found = places(tokenizer, ids, [(0, len(lead) + end) for end in range(1, 8)], prompt)
    assert text == f"{lead}a中😀文é b"
    assert found == [0, 3, 7, 10, 12, 12, 13]


def test_ppo_counts_the_value_and_each_step_once(align, models, monkeypatch):
    def first_and_all(sample):
        return rk.Score(100, spans=[rk.Span(0, min(1, len(sample.response)), 1), rk.Span(0, len(sample.response), 10)])

    model = transformers.AutoModelForCausalLM.from_pretrained(models.get())
    given = []
    gae = ppo.gae
    model.generation_config.eos_token_id = list(range(5, 45))
    monkeypatch.setattr(
        ppo, "gae", lambda rewards, *rest, **named: given.append(rewards) or gae(rewards, *rest, **named)
    )
    run = align(
        model=model, reward=first_and_all, step_rewards="raw", step_weight=2, scale_rewards=False, batch_size=16,
    )  # fmt: skip
    lines = tiny.read_jsonl(run.output / "rollouts.jsonl")
    assert [rewards.sum() for rewards in given] == [122] * 32
    plain = [(line, it.tolist()) for line, it in zip(lines, given, strict=True) if line["response"].isascii()]
    plain = [(line, it) for line, it in plain if line["response"] == line["response"].strip() and len(it) > 2]
    assert {line["finished"] for line, _ in plain} == {True, False}
    for line, rewards in plain:
        assert rewards[0] == 2
        assert rewards[-2:] == ([20, 100] if line["finished"] else [0, 120])
    assert [run.metrics[0][name] for name in ("reward", "step_reward", "spans")] == [100, 22, 2]
    assert [span[2] for span in lines[0]["spans"]] == [2, 20]


def test_ppo_learns_from_spans_alone(align):
    run = align(eval_data=PROMPTS[16:], max_steps=20, eval_every=20, batch_size=16, learning_rate=5e-3)
    assert run.before["reward"] == run.after["reward"] == 0
    assert run.after["reward/mean_span"] > run.before["reward/mean_span"] + 0.15
    assert not any("never told two responses apart" in warning for warning in run.warnings)


def test_steps_are_scaled_with_the_value(align):
    reward = rk.load(letters) + rk.load(tiny.vowels)
    plain, scaled = (align(str(scale), reward=scale * reward + scale, adam_epsilon=1e-3) for scale in (1, 1000))
    assert tiny.largest_difference(plain.output, scaled.output) < 1e-6
    assert scaled.metrics[0]["step_reward"] == pytest.approx(1000 * plain.metrics[0]["step_reward"]) != 0


@pytest.mark.parametrize(("algorithm", "settings"), [("p3o", {}), ("ppo", {"step_rewards": "off"})])
def test_without_step_rewards_only_the_value_counts(align, algorithm, settings):
    run = align("spans", algorithm, reward=rk.load(letters) + rk.load(tiny.vowels), **settings)
    assert tiny.largest_difference(run.output, align("value", algorithm, reward=tiny.vowels).output) == 0
    assert "step_reward" not in run.metrics[0]
    assert "only each score's value" in repr(run)


def test_math_and_a_step_reward_are_one_reward(align):
    spec = "{type: sum, members: [math, 'test_step_rewards:letters']}"
    run = align(reward=spec, step_threshold=0.5, spans_replace_value=True)
    lines = tiny.read_jsonl(run.output / "rollouts.jsonl")
    firsts = [-0.5 * (len(line["response"]) > 1 and line["response"][0] not in "aeiou") for line in lines]
    assert run.metrics[0]["step_reward"] == pytest.approx(fmean(firsts)) != 0
    assert run.metrics[0]["reward"] == run.metrics[0]["reward/math"]
    assert "Clip at 0.5, then Delta" in repr(run)


def test_step_settings_that_do_nothing_are_told(align):
    with pytest.raises(rk.InputError, match="`step_threshold` has no effect when `step_rewards` is delta"):
        align(step_rewards="delta", step_threshold=0.5)
    run = align(reward=tiny.vowels, step_weight=2)
    assert "`step_weight` had no effect, as the reward gave no spans" in run.warnings
    run = align("zero", reward=lambda sample: rk.Score(1, spans=[rk.Span(0, 0, -1)]))
    assert any("--step-rewards raw" in warning for warning in run.warnings)
