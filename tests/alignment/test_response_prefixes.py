"""Rows with a `response_prefix`: step pairs offline, and prefixes that an online algorithm goes on from."""

from dataclasses import replace

import pytest
import real_templates
import transformers
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE
from trajectories import group_of, trajectory_of

import rewardkit as rk
from rewardkit.engine.tokens.examples import encode_rows
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.extend import Grpo, GrpoSettings
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.detection import parse

BRIEF = {"max_steps": 1, "batch_size": 1, "group_size": 2, "max_new_tokens": 6, "eval_fraction": 0, "save_every": 0}


def step_pair(prefix):
    steps = {"chosen": f"{prefix}Then 4.\n\n", "rejected": f"{prefix}It is 5."}
    return {"prompt": "2 + 2?", "response_prefix": prefix, **steps, "chosen_finished": False, "rejected_finished": True}


def encoded(record, tokenizer):
    renderer = PolicyRenderer(tokenizer, 4096, True, [tokenizer.eos_token_id])
    [sample] = encode_rows([parse(record, {}, {}, "", "")], renderer, DropCounts())
    return sample.example, renderer


@pytest.mark.parametrize(
    ("name", "prefix"), [("qwen3", ""), *((name, "<think>\nFirst 2.\n\n") for name in real_templates.ORIGINALS[::4])]
)
def test_only_a_step_carries_loss_and_only_a_finished_one_stops(name, prefix):
    tokenizer = real_templates.tokenizer(name)
    example, renderer = encoded(step_pair(prefix), tokenizer)
    opening = renderer.render("2 + 2?", [], {}).prompt
    assert example.prompt == opening + tokenizer.encode(prefix, add_special_tokens=False)
    assert example.loss_mask is None
    stop = tokenizer.decode(renderer.stop_ids[:1])
    assert list(map(tokenizer.decode, example.responses)) == ["Then 4.\n\n", f"It is 5.{stop}"]


def test_a_blank_line_has_the_tokens_that_it_has_before_a_word():
    vocabulary = {piece: n for n, piece in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"])}
    inner = Tokenizer(BPE(vocabulary, [("Ċ", "Ċ")]))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)  # GPT-2's
    inner.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    example, _ = encoded(step_pair(" First.\n\n"), tokenizer)
    assert example.prompt + example.responses[0] == tokenizer.encode("2 + 2? First.\n\nThen 4.\n\nSo")[:-2]


def test_a_stop_token_in_a_prefix_stays_text():
    example, renderer = encoded(step_pair("<|im_end|>"), real_templates.tokenizer("qwen3"))
    assert example.prompt.count(renderer.stop_ids[0]) == 1  # the user's turn


def test_a_response_must_begin_with_its_prefix():
    with pytest.raises(rk.InputError, match="does not begin with `response_prefix`"):
        parse(step_pair("First.") | {"chosen": "Then 4."}, {}, {}, "", "")


def test_a_prefix_is_continued_with_no_loss_and_the_reward_reads_it(tmp_path):
    prefix = "<think>\nFirst 2.\n\n"
    samples = []
    trained = []

    def reward(sample):
        samples.append(sample)
        spans = [rk.Span(0, len(prefix) - 2, 7.0), rk.Span(len(prefix), len(sample.response_text), 3.0)]
        return rk.Score(float(len(samples)), spans=spans)

    class Watched(Grpo):
        def training_samples(self, groups):
            trained.extend(groups[0].trajectories)
            return super().training_samples(groups)

    class Settings(GrpoSettings):
        algorithm_class = Watched

    model = real_templates.saved_model("qwen3", tmp_path / "model")
    data = [{"prompt": "2 + 2?", "response_prefix": prefix}]
    steps = {"step_rewards": "step-augmented", "report_samples": 0}
    rk.align(Settings, model=model, data=data, reward=reward, output=tmp_path / "run", **BRIEF, **steps)
    tokenizer = real_templates.tokenizer("qwen3")
    assert len(trained) == 2
    for trajectory in trained:
        assert tokenizer.decode(trajectory.example.prompt).endswith(f"assistant\n{prefix}")
        assert trajectory.length == len(trajectory.old_logprobs) <= 6
        assert trajectory.response == prefix + tokenizer.decode(trajectory.token_ids[: -trajectory.finished or None])
        assert len(trajectory.step_rewards) == 1
        assert trajectory.response in [sample.response for sample in samples]
    assert all(sample.reasoning.startswith("\nFirst 2.") for sample in samples)


def test_a_response_that_is_scored_again_from_its_text_does_not_take_its_prefix_for_its_tokens():
    sampled = replace(trajectory_of(None, [8, 9]), prefix_tokens=1)
    row = group_of([sampled]).prompt.row
    assert sampled.sample(row).token_ids == [7, 8, 9]
    assert replace(sampled, token_ids=[]).sample(row).token_ids is None


def test_a_critics_warm_up_is_checked_against_the_rows_that_are_kept(models, tmp_path):
    data = [{"prompt": "Q"}, {"prompt": "R", "response_prefix": "word " * 100}]
    settings = BRIEF | {"max_steps": None, "max_length": 64, "critic_warmup": 1, "dry_run": True}
    with pytest.raises(rk.InputError, match="takes all 1 steps"):
        rk.align("ppo", model=models.get(), data=data, reward="length", output=tmp_path / "run", **settings)


def test_a_reward_model_reads_a_step_pair_whole(models):
    items = rk.preview_data([step_pair("First.\n\n")], model=models.get(task="SequenceClassification")).items
    assert [item["text"].count("First.") for item in items] == [1, 1]
