"""On one-token responses, E[r] - beta * KL(pi || ref) is maximised by pi* proportional to ref * exp(r / beta)."""

from itertools import combinations

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import rewardkit as rk

pytestmark = pytest.mark.slow

ARMS = ["a", "b", "c", "d"]
REWARDS = {"x": [1.0, 0.0, 0.5, -0.5], "y": [9.5, 10.0, 9.0, 10.25]}
BETA = 0.5


@pytest.fixture(scope="module")
def bandit(tmp_path_factory):
    """The prompt x or y is the state. The four arms hold nearly all the probability."""
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate([*ARMS, "x", "y", "</s>"])}, "</s>"))
    inner.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    inner.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    config = transformers.PhiConfig(
        vocab_size=7, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2,
        initializer_range=0.1, bos_token_id=None, eos_token_id=6,
    )  # fmt: skip
    torch.manual_seed(0)
    model = transformers.PhiForCausalLM(config)
    model.lm_head.bias.data = torch.tensor([-0.5, 0.5, 0.0, 0.3, -30, -30, -30])
    folder = tmp_path_factory.mktemp("bandit")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def distribution(folder, temperature=1.0):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        return (model(torch.tensor([[4], [5]])).logits[:, 0, :4] / temperature).softmax(-1)


def optimum(bandit, temperature=1.0):
    return (distribution(bandit, temperature).log() + torch.tensor(list(REWARDS.values())) / BETA).softmax(-1)


def distance(first, second):
    return float((first - second).abs().sum(-1).max() / 2)


def arm_reward(sample):
    return REWARDS[sample.prompt][ARMS.index(sample.response)]


def test_the_optimum_is_far_from_the_start(bandit):
    assert distance(distribution(bandit), optimum(bandit)) > 0.35


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("p3o", {"clipping": "joint"}),
        ("p3o", {"clipping": "separate"}),
        ("p3o", {"temperature": 0.6, "group_size": 3}),
        ("ppo", {"critic": "shared", "critic_learning_rate": 0.1, "value_clip": 10, "value_weight": 0.01}),
        ("ppo", {"critic": "policy", "critic_learning_rate": 0.03, "value_clip": 10}),
        ("rloo", {}),
        ("dr-grpo", {"beta": BETA * 7 / 8}),  # the group's mean holds the response's own reward
    ],
)
def test_online_methods_reach_the_optimum(bandit, tmp_path, algorithm, settings):
    settings = {
        "group_size": 8,
        "learning_rate": 5e-3,
        "schedule": "linear",
        "max_steps": 150,
        "beta": BETA,
        **settings,
    }
    run = rk.align(
        algorithm, model=bandit, data=[{"prompt": "x"}, {"prompt": "y"}] * 4, reward=arm_reward, output=tmp_path,
        scale_rewards=False, max_new_tokens=1, batch_size=8, **settings,
    )  # fmt: skip
    temperature = settings.get("temperature", 1.0)
    gap = distance(distribution(run.output, temperature), optimum(bandit, temperature))
    print(f"total variation from the optimum: {gap:.4f}")
    assert gap < 0.02


@pytest.mark.parametrize(
    ("algorithm", "settings", "flipped"),
    [
        ("dpo", {}, 0),
        ("rpo", {"variant": "reward-aware", "distance": "squared"}, 0),
        ("copg", {}, 0),
        ("rdpo", {"flip_rate": 0.2}, 0.2),
        ("ipo", {}, 0),
    ],
)
def test_offline_methods_reach_the_optimum(bandit, tmp_path, algorithm, settings, flipped):
    model = transformers.AutoModelForCausalLM.from_pretrained(bandit)
    model.generation_config.eos_token_id = [0, 1, 2, 3]
    rows = [
        {
            **{"prompt": prompt, "chosen": ARMS[i], "rejected": ARMS[j], "chosen_score": r[i], "rejected_score": r[j]},
            "p_chosen": flipped + (1 - 2 * flipped) * torch.tensor(r[i] - r[j]).sigmoid().item(),
        }
        for prompt, r in REWARDS.items()
        for i, j in combinations(range(4), 2)
    ]
    run = rk.align(
        algorithm, model=model, data=rows, output=tmp_path, beta=BETA, max_steps=200,
        learning_rate=1e-2, report_samples=0, **settings,
    )  # fmt: skip
    best = optimum(bandit)
    rewards = torch.tensor(list(REWARDS.values()))
    if algorithm == "ipo":  # its reward is the mean chance of winning
        wins = (rewards[:, :, None] - rewards[:, None]).sigmoid().mean(-1)
        best = (distribution(bandit).log() + wins / BETA).softmax(-1)
    gap = distance(distribution(run.output), best)
    print(f"total variation from the optimum: {gap:.4f}")
    assert gap < 0.005


#: a beats b, b beats c, c beats a, and all beat d. Without a KL weight, the equilibrium is (1/4, 1/2, 1/4, 0).
WINS = torch.tensor([[0.5, 0.7, 0.1, 0.9], [0.3, 0.5, 0.7, 0.9], [0.9, 0.3, 0.5, 0.9], [0.1, 0.1, 0.1, 0.5]])


class Cyclic(rk.Comparator):
    def compare(self, pairs):
        return [rk.Verdict(float(WINS[ARMS.index(a.response), ARMS.index(b.response)])) for a, b in pairs]


@pytest.mark.parametrize("share", [0.25, 0.5])
def test_nash_md_reaches_the_equilibrium_of_a_cyclic_preference(bandit, tmp_path, share):
    """There, log(policy / reference) is the chance of beating the blend, over beta."""
    beta = 0.1
    reference = distribution(bandit).log()
    logits = reference
    for _ in range(5000):
        blend = ((1 - share) * logits + share * reference).softmax(-1)
        logits = 0.99 * logits + 0.01 * (reference + blend @ WINS.T / beta)
    run = rk.align(
        "nash-md", model=bandit, data=[{"prompt": "x"}, {"prompt": "y"}] * 4, reward=Cyclic(), output=tmp_path,
        beta=beta, reference_share=share, max_new_tokens=1, batch_size=8, group_size=16, learning_rate=5e-3,
        schedule="linear", max_steps=150, minibatches=1,
    )  # fmt: skip
    gap = distance(distribution(run.output), logits.softmax(-1))
    print(f"total variation from the equilibrium: {gap:.4f}")
    assert gap < 0.05 < 0.2 < distance(reference.exp(), logits.softmax(-1))


@pytest.mark.parametrize("optimizer", ["crpg", "codpo", "crraft"])
def test_cgpo_keeps_a_rule_that_the_reward_pays_to_break(bandit, tmp_path, optimizer):
    settings = {"model": bandit, "data": [{"prompt": "x"}] * 8, "reward": arm_reward, "max_new_tokens": 1}
    settings |= {"group_size": 4, "batch_size": 8, "learning_rate": 5e-3, "max_steps": 30}
    ppo = distribution(rk.align("ppo", output=tmp_path / "ppo", **settings).output)[0]
    ruled = {"constraint": lambda sample: sample.response != "a", "optimizer": optimizer}
    cgpo = distribution(rk.align("cgpo", output=tmp_path / "cgpo", **ruled, **settings).output)[0]
    print(f"the rule is broken by PPO {ppo[0]:.1%} of the time, and by {optimizer} {cgpo[0]:.1%}")
    assert cgpo[0] < ppo[0] / 5 and ARMS[cgpo.argmax()] == "c"
