import math
from statistics import fmean

import pytest
import tiny
import transformers

import rewardkit as rk
from rewardkit.core.statistics import pass_at_k

PROMPTS = [{"prompt": row["prompt"], "reference": n, "topic": f"t{n}"} for n, row in enumerate(tiny.pairs(24))]


@pytest.fixture
def align(models, tmp_path):
    def run(algorithm, name="run", **settings):
        usual = {"model": models.get(), "data": PROMPTS[:16], "reward": tiny.vowels, "max_new_tokens": 4}
        settings = {**usual, "max_steps": 2, "batch_size": 4, "learning_rate": 1e-3, **settings}
        return rk.align(algorithm, output=tmp_path / name, **settings)

    return run


def rollouts(run, split="train"):
    return [line for line in tiny.read_jsonl(run.output / "rollouts.jsonl") if line["split"] == split]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["ppo", "p3o"])
def test_it_learns_and_keeps_its_best(align, algorithm, curves):
    run = align(algorithm, eval_data=PROMPTS[16:], max_steps=24, eval_every=8, batch_size=16, learning_rate=5e-3)
    assert [line["step"] for line in run.evaluations] == [0, 8, 16, 24]
    assert run.after["reward_interval"][0] > run.before["reward_interval"][1]
    assert run.before["kl"] == 0 < run.after["kl"]
    best = max(run.evaluations[1:], key=lambda line: line["reward"])
    assert run.best == {"step": best["step"], "reward": best["reward"]}
    assert {"step", "loss", "grad_norm", "seconds", "reward", "kl", "length"} <= run.metrics[0].keys()
    assert "Responses before and after" in (run.output / "report.html").read_text()


def test_the_best_checkpoint_is_the_policy_at_its_step(align):
    calls = []

    def falling(sample):
        """From the end of the starting policy's evaluation."""
        calls.append(sample)
        return tiny.vowels(sample) - (len(calls) if len(calls) > 16 else 1000)

    run = align("p3o", reward=falling, eval_data=PROMPTS[16:], max_steps=3, eval_every=1)
    calls.clear()
    one_step = align("p3o", "short", reward=falling, eval_data=PROMPTS[16:], max_steps=1)
    assert run.best["step"] == 1
    assert tiny.largest_difference(run.output / "best", one_step.output) == 0
    assert tiny.largest_difference(run.output, one_step.output) > 0
    assert transformers.AutoModelForCausalLM.from_pretrained(run.output / "best").config.model_type == "llama"


@pytest.mark.parametrize("algorithm", ["ppo", "p3o"])
@pytest.mark.parametrize(("scale", "shift"), [(1e-6, 0), (1e4, -3e6)])
def test_the_scale_of_a_reward_is_moot(align, algorithm, scale, shift):
    plain = align(algorithm, adam_epsilon=1e-3)
    scaled = align(algorithm, "scaled", adam_epsilon=1e-3, reward=lambda s: scale * tiny.vowels(s) + shift)
    assert tiny.largest_difference(plain.output, scaled.output) < 1e-6


def test_p3o_ignores_a_shift_for_each_prompt(align):
    plain = align("p3o", adam_epsilon=1e-3)
    shifted = align("p3o", "shifted", adam_epsilon=1e-3, reward=lambda s: tiny.vowels(s) + 10 * s.reference)
    assert tiny.largest_difference(plain.output, shifted.output) < 1e-6


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"precision": "bf16"}], ids=str)
def test_the_first_ratio_is_one(align, models, settings):
    model = models.get("gpt2", attn_pdrop=0.5, resid_pdrop=0.5, embd_pdrop=0.5)
    run = align("ppo", model=model, temperature=0.6, minibatches=1, **settings)
    assert run.metrics[0]["kl"] == 0
    assert [line["ratio"] for line in run.metrics] == pytest.approx(
        [1, 1], abs=1e-3 if "precision" in settings else 1e-5
    )


def test_the_reward_reads_text_with_its_own_tokenizer(align, models):
    reward = rk.load(models.classifier("bert"))
    run = align("ppo", reward=reward)
    lines = rollouts(run)
    alone = reward([line["prompt"] for line in lines], [line["response"] for line in lines])
    assert [line["reward"] for line in lines] == pytest.approx(alone, abs=1e-5)
    assert run.paths["critic"] == "a head on the policy"


def test_each_response_keeps_its_row_and_its_parts(align):
    def own_row(sample):
        row = PROMPTS[sample.reference]
        return rk.Score(
            float(row["prompt"] == sample.prompt and row["topic"] == sample.meta["topic"]),
            parts={"n": sample.reference},
        )

    run = align("p3o", reward=rk.load(own_row) + 0.1 * rk.load(tiny.vowels))
    assert len(rollouts(run)) == 16
    for line in rollouts(run):
        assert line["parts"]["own_row"] == 1
        assert PROMPTS[line["parts"]["own_row/n"]]["prompt"] == line["prompt"]
    assert run.metrics[0]["reward/own_row"] == 1


@pytest.mark.parametrize("algorithm", ["ppo", "p3o"])
def test_failures_are_counted_and_never_trained_on(align, algorithm):
    def some(sample):
        return [None, math.nan][sample.reference % 2] if sample.reference % 4 < 2 else tiny.vowels(sample)

    run = align(algorithm, reward=some, shuffle=False)
    assert run.sampled["failed"] == 8
    assert run.metrics[0]["reward"] == pytest.approx(fmean(line["reward"] for line in rollouts(run)[4:8]))
    assert all(line["reason"] for line in rollouts(run) if line["reward"] is None)
    other_prompts = [row | {"prompt": "other"} if row["reference"] % 4 < 2 else row for row in PROMPTS[:16]]
    other = align(algorithm, "other", reward=some, shuffle=False, data=other_prompts)
    assert tiny.largest_difference(run.output, other.output) < 1e-4


@pytest.mark.parametrize("steps", [1, 10])
def test_a_reward_that_keeps_failing_stops_the_run(align, tmp_path, steps):
    with pytest.raises(rk.ScoringError, match="the reward failed on"):
        align("p3o", reward=lambda sample: 1 / 0, max_steps=steps)
    assert not (tmp_path / "run/rewardkit.json").exists()


def test_a_constant_reward_is_reported(align):
    assert any(
        "never told two responses apart" in warning for warning in align("p3o", reward=lambda sample: 3).warnings
    )


def test_only_cut_off_responses_are_penalised(align, models):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.get())
    model.generation_config.eos_token_id = list(range(5, 25))
    run = align(
        "p3o",
        model=model,
        reward=lambda sample: 0,
        cut_off_penalty=1,
        max_steps=15,
        batch_size=16,
        learning_rate=1e-2,
    )
    cut_off = [line["cut_off"] for line in run.metrics]
    assert cut_off[0] > 0.6 > 0.3 > cut_off[-1]
    assert run.sampled["cut_off"] == sum(not line["finished"] for line in rollouts(run))


def test_pass_at_k_for_a_pass_or_fail_reward(align):
    run = align("p3o", reward=lambda s: "e" in s.response, eval_data=PROMPTS[16:], eval_samples=4, monitor="length")
    lines = [line for line in rollouts(run, "held-out") if line["step"] == 2]
    passed = [sum(line["reward"] for line in lines[n : n + 4]) for n in range(0, 32, 4)]
    assert run.after["pass@1"] == pytest.approx(sum(passed) / 32)
    assert run.after["pass@4"] == pytest.approx(fmean(count > 0 for count in passed))
    assert run.after["monitor"] == pytest.approx(fmean(len(line["response"].split()) for line in lines))
    assert pass_at_k(4, 1, 2) == 0.5


def test_a_comparator_trains_and_is_measured_against_the_start(align):
    class MoreVowels(rk.Comparator):
        def compare(self, pairs):
            return [rk.Verdict(float(tiny.vowels(a) > tiny.vowels(b))) for a, b in pairs]

    run = align("p3o", reward=MoreVowels(), eval_data=PROMPTS[16:], max_steps=20, batch_size=16, learning_rate=5e-3)
    assert run.before["reward"] == 0.5
    assert run.after["reward"] > 0.75
    with pytest.raises(rk.InputError, match="`group_size` must be at least 2"):
        align("ppo", "alone", reward=MoreVowels(), group_size=1)


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [None, 2])
@pytest.mark.parametrize("critic", ["auto", "reward", "policy", "shared", "path"])
def test_every_critic_learns_while_the_policy_waits(align, models, critic, lora_rank):
    run = align(
        "ppo", reward=models.classifier(), critic=models.get("qwen3") if critic == "path" else critic,
        lora_rank=lora_rank, critic_warmup=3, max_steps=4, data=PROMPTS[:4], critic_learning_rate=1e-2,
    )  # fmt: skip
    assert [line["kl"] for line in run.metrics] == pytest.approx([0] * 4, abs=1e-5)
    assert all(line["grad_norm"] > 0 for line in run.metrics)
    assert {"auto": "the reward", "shared": "a head", "path": "qwen3"}.get(critic, f"the {critic}") in run.paths[
        "critic"
    ]


def test_the_policy_moves_after_the_critics_warm_up(align, models):
    assert tiny.largest_difference(align("ppo", critic_warmup=1).output, models.get()) > 1e-4


def test_a_reward_model_critic_is_in_the_units_of_the_scaled_reward(align, models):
    def first_value_loss(name, stretch=1, **options):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(models.classifier())
        model.score.weight.data *= stretch
        run = align("ppo", name, reward=rk.load(model, **options), critic="reward", max_steps=1, minibatches=1)
        return run.metrics[0]["value_loss"]

    usual = first_value_loss("usual")
    assert first_value_loss("stretched", 1000) == pytest.approx(usual, rel=1e-3)
    assert first_value_loss("turned", -1, weights={0: -5}) == pytest.approx(usual, rel=1e-3)


def test_a_new_critic_takes_the_start_up_check_too(align, models):
    assert (
        "padded forward mode" in align("ppo", model=models.get("bloom"), critic="policy", max_steps=1).paths["critic"]
    )


def test_generation_settings_that_cannot_be_saved_do_not_cost_the_run(align, models):
    model = transformers.AutoModelForCausalLM.from_pretrained(models.get())
    model.generation_config.pad_token_id = -1
    assert transformers.GenerationConfig.from_pretrained(align("p3o", model=model).output).eos_token_id == [3, 1]


def test_a_critic_that_cannot_read_the_policy_is_refused(align, models):
    with pytest.raises(rk.InputError, match="cannot be the critic: it is not a single model"):
        align("ppo", critic="reward")
    with pytest.raises(rk.InputError, match="cannot be the critic: it is not a decoder"):
        align("ppo", critic=models.classifier("bert"))


def test_beta_follows_a_kl_target(align):
    run = align("p3o", max_steps=3, learning_rate=0, kl_target=5, kl_horizon=16, beta=0.1)
    assert [line["beta"] for line in run.metrics] == pytest.approx([0.1, 0.09, 0.081])
