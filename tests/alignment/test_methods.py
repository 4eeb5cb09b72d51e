"""Every method of `align` learns a tiny task, and each of its parts does what it says."""

import math
from statistics import fmean

import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.alignment.online.settings.shared import OnlineSettings
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.loop import Loop
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local.blend import BlendedGenerator

ONLINE = [name for name, it in ALGORITHMS.items() if issubclass(it, OnlineSettings)]
PAIRS = [row | {"chosen_score": 1, "rejected_score": 0} for row in tiny.pairs(88)]
PROMPTS = [{"prompt": row["prompt"]} for row in PAIRS]


@pytest.fixture
def align(models, tmp_path):
    def run(algorithm, name="run", **settings):
        usual = {"model": models.get(), "data": PROMPTS[:4], "reward": tiny.vowels, "max_new_tokens": 4, "max_steps": 1}
        return rk.align(algorithm, output=tmp_path / name, **usual | {"report_samples": 0} | settings)

    return run


@pytest.fixture
def updates(monkeypatch):
    """The samples of each update."""
    seen = []
    accumulate = Loop.accumulate
    monkeypatch.setattr(
        Loop, "accumulate", lambda loop, update: seen.append(update.samples) or accumulate(loop, update)
    )
    return seen


def lines(run):
    return [it for it in tiny.read_jsonl(run.output / "rollouts.jsonl") if it["split"] == "train"]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", [name for name in ALGORITHMS if name not in (*ONLINE, "sft", "dpo", "rpo")])
def test_offline_methods_learn_to_prefer_the_chosen_response(models, tmp_path, algorithm):
    data = {"data": PAIRS[:64], "eval_data": PAIRS[64:], "report_samples": 0, "eval_every": 99}
    run = rk.align(algorithm, model=models.get(), output=tmp_path, learning_rate=5e-3, max_steps=16, **data)
    implied = {"type": "implicit", "path": run.output, "reference": models.get()}
    same_length = [{"prompt": row["prompt"], "chosen": " good", "rejected": " bad"} for row in PAIRS[64:]]
    assert rk.evaluate(implied, same_length).score > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        *((name, {}) for name in ONLINE if name not in ("ppo", "p3o", "cgpo", "distill")),
        ("grpo", {"entropy_share": 0.5, "rank_filter": "best-worst", "ratio": "sequence"}),
        ("ppo", {"rank_filter": "best-worst"}),
    ],
)
def test_online_methods_raise_their_reward(align, algorithm, settings):
    usual = {"data": PAIRS[:48], "eval_data": PAIRS[64:], "learning_rate": 0.01, "group_size": 4, "max_steps": 10}
    if "rounds" in ALGORITHMS[algorithm].model_fields:
        usual |= {"batch_size": 4, "reward": None if algorithm == "spin" else tiny.vowels}
    run = align(algorithm, **usual | settings)
    assert run.after["reward_interval"][0] > run.before["reward_interval"][1]


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ONLINE)
def test_every_online_method_takes_groups_of_two_and_leaves_out_failures(align, models, algorithm):
    own = {"cgpo": {"constraint": lambda it: True}, "distill": {"teacher": models.get(seed=1)}}.get(algorithm, {})
    run = align(
        algorithm, data=PAIRS[:48], group_size=2, max_failure_rate=0.9, **own,
        reward=lambda it: None if len(it.response) % 4 == 0 else tiny.vowels(it),
    )  # fmt: skip
    assert 0 < run.sampled["failed"] < run.sampled["replies"] and math.isfinite(run.metrics[0]["loss"])


@pytest.mark.parametrize(
    ("algorithm", "settings", "said"),
    [
        ("online-dpo", {"clip": 0.1}, "has no setting `clip`"),
        ("rloo", {"advantage": "group-std"}, "has no setting `advantage`"),
        ("grpo", {"group_size": 1}, "group_size"),
        ("grpo", {"scale_rewards": True}, "no effect"),
        ("dapo", {"kl_term": "k3"}, "when `beta` is 0"),
        ("grpo", {"step_weight": 1}, "no effect"),
        ("cgpo", {"constraint": "json", "eta": 1}, "no effect with crpg"),
        ("cgpo", {}, "needs `constraint`"),
        ("iterative-dpo", {"minibatches": 2}, "has no setting"),
        ("ppo", {"average_share": 0.2}, "without `average_with`"),
        ("dapo", {"average_with": "other"}, "does not read the reference"),
        ("iterative-dpo", {"average_with": "other"}, "does not read the reference"),
        ("spin", {}, "a response to learn from is needed"),
        ("grpo", {"reward": {"type": "corrected", "reward": "json", "false_negative": 0.1}}, "erase the correction"),
    ],
)
def test_what_a_method_does_not_use_is_refused(align, algorithm, settings, said):
    with pytest.raises(rk.InputError, match=said):
        align(algorithm, **settings)


def advantages(updates):
    """By response."""
    return {tuple(it.example.prompt + it.example.responses[0]): it.advantages for update in updates for it in update}


def test_weights_for_each_side_and_for_uncertainty(align, updates):
    def doubtful(sample):
        return rk.Score(tiny.vowels(sample), std=2.0)

    align("grpo", "plain", reward=doubtful)
    plain = advantages(updates)
    run = align("grpo", reward=doubtful, positive_weight=0.1, doubt_weight=3)
    spread = torch.tensor([it["reward"] for it in lines(run)]).std(correction=0)
    for response, own in advantages(updates[2:]).items():
        torch.testing.assert_close(own, plain[response] * (0.1 if own[0] > 0 else 1) / (1 + 3 * (2 / spread) ** 2))


def test_only_the_least_certain_tokens_are_trained_on(align, updates, models):
    align("grpo", entropy_share=0.25)
    model = transformers.AutoModelForCausalLM.from_pretrained(models.get())
    entropies = []
    kept = []
    for ids, own in advantages(updates).items():
        logits = model(torch.tensor([ids])).logits[0, -len(own) - 1 : -1].detach()
        entropies.append(torch.distributions.Categorical(logits=logits).entropy())
        kept.append(own != 0)
    entropies = torch.cat(entropies)
    kept = torch.cat(kept)
    assert entropies[kept].min() >= entropies[~kept].max() - 1e-5 and 0.2 < kept.float().mean() < 0.35


def test_dapo_drops_zero_variance_groups_and_grpo_counts_them(align):
    def reward(sample):
        return tiny.vowels(sample) * sample.prompt.startswith("0")

    runs = [align(name, name, reward=reward, group_size=3, max_refills=0).metrics[0] for name in ("dapo", "grpo")]
    assert [(metrics["equal_groups"], metrics["units"]) for metrics in runs] == [(3, 3), (3, 12)]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["step-augmented", "selective", "capo", "progress"])
def test_step_rewards_are_learnt_from_in_a_group(align, way):
    def first_step(sample):
        """It is right if it holds an e. Only the selective form needs an outcome that differs."""
        is_right = "e" in sample.response[:3]
        cut = min(3, len(sample.response))
        return rk.Score(float(is_right and way == "selective"), spans=[rk.Span(0, cut, float(is_right))])

    data = {"data": PROMPTS[:32], "eval_data": PROMPTS[64:], "learning_rate": 0.01, "max_steps": 10, "batch_size": 8}
    run = align("grpo", reward=first_step, step_rewards=way, **data)
    assert run.after["reward/mean_span"] > run.before["reward/mean_span"] + 0.3
    assert not any("never told" in warning for warning in run.warnings)


def test_a_step_is_right_in_its_own_rewards_units_and_no_signal_is_warned_of(align, updates):
    steps = rk.load(lambda it: rk.Score(0.0, spans=[rk.Span(0, len(it.response), 0.9)]))
    align("grpo", "weighted", reward=rk.load(tiny.vowels) + 0.5 * steps, step_rewards="selective")
    found = torch.cat(list(advantages(updates).values()))
    assert found.min() == 0 < found.max()
    for way in ("selective", "capo"):
        assert any("never told" in it for it in align("grpo", way, reward=steps + 0.7, step_rewards=way).warnings)
    assert any("learnt nothing" in it for it in align("cgpo", "failed", constraint=lambda it: 0).warnings)


def test_each_tasks_judge_passes_by_its_own_range(align, serve):
    rows = [row | {"task": task} for row, task in zip(PROMPTS, ["chat", "other"], strict=False)] + PROMPTS[2:3]
    judge = {"type": "by-task", "rewards": {"chat": serve("[[2]]").spec(scale=[1, 5])}, "otherwise": 1}
    by_prompt = {it["prompt"]: it for it in lines(align("cgpo", data=rows, constraint=judge))}
    assert [by_prompt[row["prompt"]]["parts"].get("passes") for row in rows] == [0, 1, None]


def test_a_response_from_the_data_follows_the_prompt_as_it_was_sampled(align, updates, models):
    rows = [{"prompt": "the cat ", "response": "runs"}]
    align("spin", model=models.get(template=None), data=rows, reward=None, max_new_tokens=8)
    example = updates[0][0].example
    assert tiny.tokenizer().decode(example.prompt + example.responses[0]) == "the cat runs</s>"


def test_online_dpo_is_dpo_on_the_best_and_worst_and_a_round_starts_from_its_own_reference(align, updates):
    run = align("online-dpo", "online", group_size=3, minibatches=1, max_steps=2, learning_rate=0.01)
    pairs = [unit.trajectories for unit in updates[1]]
    gaps = [0.1 * (better.kl - worse.kl) for better, worse in pairs]
    assert run.metrics[1]["loss"] == pytest.approx(fmean(math.log1p(math.exp(-it)) for it in gaps), abs=1e-5)
    values = {
        it["prompt"]: [own["reward"] for own in lines(run)[12:] if own["prompt"] == it["prompt"]] for it in PROMPTS[:4]
    }
    assert {(a.reward, b.reward) for a, b in pairs} == {(max(it), min(it)) for it in values.values()}
    rounds = align("iterative-dpo", data=PROMPTS[:6], max_steps=None, learning_rate=0.01)
    assert [it["loss"] for it in rounds.metrics] == pytest.approx([math.log(2)] * 3, abs=1e-5)
    assert len({it["prompt"] for it in lines(rounds)}) == 6 and rounds.metrics[2]["kl"] != 0


def test_trpa_by_hand(align, updates):
    run = align(
        "trpa", reward=lambda it: min(2, it.response.count("e")) / 2, minibatches=1, max_steps=2, learning_rate=0.01
    )
    losses = []
    for unit in updates[1]:
        for better, worse in ([unit.trajectories[n] for n in places] for places in unit.pairs):
            gap = better.kl / better.length - worse.kl / worse.length
            losses.append(math.log1p(math.exp(-(0.25 if better.reward == 1 else 0.1) * gap)))
    assert run.metrics[1]["loss"] == pytest.approx(fmean(losses), abs=1e-5) and len(losses) > 100


def test_crraft_falls_back_on_the_rows_response_if_that_passes(align, updates):
    passed = {PAIRS[0]["chosen"]}
    align("cgpo", data=PAIRS[:2], optimizer="crraft", constraint=lambda it: it.response in passed, max_new_tokens=8)
    [[unit]] = updates
    assert unit.weight == 0.5 and tiny.tokenizer().decode(unit.example.responses[0][:-1]) == PAIRS[0]["chosen"]


def test_rows_of_each_task_go_to_their_own_reward_and_judge(align):
    rows = [row | {"task": task} for row, task in zip(PROMPTS, ["long", "vowels", "unknown"], strict=False)]
    reward = {"type": "by-task", "rewards": {"long": "length", "vowels": tiny.vowels}}
    judge = {"type": "by-task", "rewards": {"long": lambda it: False}, "otherwise": 1}
    by_prompt = {it["prompt"]: it for it in lines(align("cgpo", data=rows, reward=reward, constraint=judge))}
    long, vowels, unknown = (by_prompt[row["prompt"]] for row in rows)
    assert (long["reward"], long["parts"]["passes"]) == (len(long["response"].split()), 0)
    assert (vowels["reward"], vowels["parts"]["passes"]) == (tiny.vowels(rk.Sample("", vowels["response"])), 1)
    assert unknown["reward"] is None and "`task` is unknown" in unknown["reason"]


@pytest.mark.parametrize("has_adapters", [False, True])
def test_a_blend_samples_from_the_mean_of_two_models_logits(models, has_adapters):
    first = tiny.policy(models.get())
    second = tiny.policy(models.get() if has_adapters else models.get(seed=1))
    if has_adapters:
        first.add_lora(2, 4.0)
        for weight in filter(lambda it: it.requires_grad, first.parameters()):
            torch.nn.init.normal_(weight, std=0.1)
    blend = BlendedGenerator(first, first if has_adapters else second, [], 0.25)
    [[one, _]] = blend.generate([Request([5, 6], 2, (0,))], Sampling(4))
    own, other = (it.model(torch.tensor([[5, 6, *one.ids]])).logits[0, 1:-1] for it in (first, second))
    expected = (0.75 * own + 0.25 * other).log_softmax(-1)[range(4), one.ids]
    assert one.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def test_salsas_reference_is_the_mean_of_the_weights(align, updates, models):
    align("grpo", average_with=models.get(seed=1), average_share=0.25, lora_rank=2)
    mean = tiny.policy(models.get())
    other = tiny.policy(models.get(seed=1))
    mean.load_state_dict({name: 0.75 * it + 0.25 * other.state_dict()[name] for name, it in mean.state_dict().items()})
    unit = updates[0][0]
    torch.testing.assert_close(
        unit.ref_logprobs, mean([Example(unit.example.prompt, unit.example.responses)]), atol=1e-4, rtol=0
    )
    with pytest.raises(rk.InputError, match="other shapes"):
        align("ppo", "other", average_with=models.get("gpt2"))
