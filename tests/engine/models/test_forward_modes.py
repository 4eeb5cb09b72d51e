"""Every forward mode gives the stock model's own numbers, or steps aside and says why."""

import random

import jobs
import pytest
import tiny
import torch
from stock_outputs import WINDOWED, assert_equals_stock, examples

from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.kernels import attention, logprobs
from rewardkit.engine.kernels.logprobs import token_logprobs
from rewardkit.engine.models import policy as policy_module
from rewardkit.engine.models.forward_check import choose_forward_mode
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.networks import ForwardMode
from rewardkit.engine.tokens.packing import Example, balanced_partition, grow_tree, length_buckets, micro_batches
from rewardkit.engine.tokens.responses import sequences_of


@pytest.mark.parametrize("is_policy", [True, False], ids=["policy", "classifier"])
@pytest.mark.parametrize(
    ("family", "description"),
    [
        *(
            (family, "shared-prefix forward mode")
            for family in ("llama", "qwen2", "qwen3", "gpt2", "gemma", "gemma3_text")
        ),
        *((family, "shared-prefix forward mode") for family in ("gemma2", "mistral", "gpt_oss")),
        ("bloom", "padded forward mode, because the shared-prefix mode's outputs differ"),
    ],
)
def test_the_chosen_forward_mode_equals_the_stock_model(models, family, description, is_policy):
    network = tiny.policy(models.get(family)) if is_policy else tiny.classifier(models.classifier(family))
    assert choose_forward_mode(network, 64).startswith(description)
    assert_equals_stock(network, is_policy)


@pytest.mark.parametrize("forward_mode", [ForwardMode.PADDED, ForwardMode.STOCK])
def test_padding_changes_nothing_with_absolute_positions(models, forward_mode):
    for network in (tiny.policy(models.get("gpt2")), tiny.classifier(models.classifier("gpt2"))):
        network.forward_mode = forward_mode
        assert_equals_stock(network, isinstance(network, policy_module.Policy))


@pytest.mark.parametrize("queries", [4, 128])
@pytest.mark.parametrize("family", WINDOWED)
def test_windows_soft_caps_and_sinks_equal_the_stock_models(models, monkeypatch, family, queries):
    monkeypatch.setattr(attention, "CPU_QUERIES", queries)
    policy = tiny.policy(models.get(family, **WINDOWED[family]))
    policy.model.set_attn_implementation("eager")
    assert choose_forward_mode(policy, 64) == "shared-prefix forward mode"
    assert policy.efficient_layers == (family in ("mistral", "qwen2"))
    assert policy.model.config.sliding_window == 5
    assert_equals_stock(policy, True)


def test_a_window_that_only_the_stock_mask_knows_of_is_noticed(models):
    policy = tiny.policy(models.get("qwen2_moe", use_sliding_window=True, sliding_window=20, max_window_layers=2))
    assert choose_forward_mode(policy, 64).startswith(
        "padded forward mode, because the shared-prefix mode's outputs differ"
    )
    assert_equals_stock(policy, True)


def test_long_rope_does_not_depend_on_the_batch(models):
    factors = {"short_factor": [1.0] * 4, "long_factor": [1.0, 4.0, 16.0, 32.0]}
    original = {"original_max_position_embeddings": 32}
    path = models.get("phi3", **original, rope_parameters={"rope_type": "longrope", **factors, **original})
    assert ModelSource(path).max_length(None) == 32
    long, short, _ = examples()
    stock = tiny.policy(path)
    for max_length, example in ((32, short), (64, Example(long.prompt, long.responses[1:]))):
        policy = tiny.policy(path)
        Placement(torch.device("cpu")).checked(policy, max_length)
        torch.testing.assert_close(policy([example]), stock([example]), atol=1e-4, rtol=1e-4)
    alone = policy([short])
    torch.testing.assert_close(policy([short, long])[: len(alone)], alone, atol=1e-4, rtol=1e-4)


def test_the_padded_mode_keeps_a_soft_cap(models):
    path = models.get("gemma2", **WINDOWED["gemma2"])
    plain = tiny.policy(path)
    packed = tiny.policy(path)
    choose_forward_mode(packed, 64)
    choose_forward_mode(plain, 64, share_prefixes=False)
    torch.testing.assert_close(plain(examples()), packed(examples()), atol=2e-5, rtol=1e-5)


def test_a_model_that_scales_attention_by_the_place_in_a_row_is_not_packed(models):
    policy = tiny.policy(models.get(attn_temperature_tuning=True))
    assert "by a token's place in the row" in choose_forward_mode(policy, 64)


def test_a_head_is_cast_once_and_its_gradients_add_up_as_in_one_chunk(models, monkeypatch):
    policy = tiny.policy(models.get(), "bf16")
    casts = []
    cast_once = policy_module.cast_once
    choose_forward_mode(policy, 64)
    head = policy.model.lm_head.weight
    [unchunked] = torch.autograd.grad(policy(examples()).sum(), head)
    monkeypatch.setattr(logprobs, "CPU_LOGITS_AT_ONCE", 1000)
    monkeypatch.setattr(policy_module, "cast_once", lambda layer: casts.append(layer) or cast_once(layer))
    [chunked] = torch.autograd.grad(policy(examples()).sum(), head)
    assert len(casts) == 1
    assert (chunked - unchunked).norm() < 0.01 * unchunked.norm()
    assert not torch.equal(chunked, chunked.bfloat16().float())


def test_scaled_logits_stay_in_the_shared_prefix_mode(models):
    policy = tiny.policy(models.get("cohere", logit_scale=0.3))
    assert choose_forward_mode(policy, 64) == "shared-prefix forward mode"
    assert_equals_stock(policy, True)


def test_an_unknown_head_takes_the_models_own_forward(models):
    policy = tiny.policy(models.get())
    policy.model.register_forward_hook(lambda _, inputs, output: type(output)(logits=output.logits * 2))
    assert "the model's own forward" in choose_forward_mode(policy, 64)
    assert_equals_stock(policy, True)


def test_llama_4_applies_its_output_layer_only_where_it_is_needed(models):
    policy = tiny.policy(models.get("llama4_text"))
    choose_forward_mode(policy, 64)
    assert policy.forward_mode is ForwardMode.PADDED
    assert_equals_stock(policy, True)


def test_llama_4_can_be_its_own_critic(models, tmp_path):
    run = jobs.run("ppo", models.get("llama4_text"), tmp_path, critic="policy", critic_warmup=0, max_steps=1)
    assert run.metrics[0]["value_loss"] > 0


def test_the_check_sees_a_fault_in_gradients_alone(models, monkeypatch):
    attend = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "rewardkit.engine.kernels.attention.scaled_dot_product_attention",
        lambda q, k, *a, **kw: attend(q, k.detach(), *a, **kw),
    )
    policy = tiny.policy(models.get())
    assert "gradients differ" in choose_forward_mode(policy, 64)
    assert policy.forward_mode is ForwardMode.PADDED


def test_a_prompt_is_computed_once_and_logits_only_for_responses(models):
    policy = tiny.policy(models.get())
    seen = {}
    choose_forward_mode(policy, 64)
    policy.model.get_input_embeddings().register_forward_hook(lambda _, given, out: seen.update(trunk=given[0].shape))
    policy.model.lm_head.register_forward_hook(lambda _, given, out: seen.update(head=len(out)))
    policy([Example([5, 6, 7, 8], [[9, 10, 1], [11, 1]])])
    assert seen == {"trunk": (1, 7), "head": 5}


def test_chunked_log_probs_equal_unchunked_ones_and_keep_one_chunk():
    torch.manual_seed(0)
    head = torch.nn.Linear(8, 150_000)
    states = torch.randn(45, 8, requires_grad=True)
    targets = torch.randint(150_000, (45,))
    saved = set()

    def note(tensor):
        if tensor.shape[-1:] == (150_000,) and tensor.numel() != head.weight.numel():
            saved.add((tensor.data_ptr(), len(tensor)))
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        chunked = token_logprobs(head, states, targets, 0.7, rows_at_once=10)
    unchunked = (head(states) / 0.7).log_softmax(-1)[range(45), targets]
    assert [rows for _, rows in saved] == [5]
    torch.testing.assert_close(chunked, unchunked)
    torch.testing.assert_close(
        *(torch.autograd.grad(values.sum(), [states, head.weight]) for values in (chunked, unchunked))
    )


def test_a_policy_in_small_chunks_equals_the_stock_model(models, monkeypatch):
    monkeypatch.setattr(logprobs, "CPU_LOGITS_AT_ONCE", 1000)
    policy = tiny.policy(models.get())
    choose_forward_mode(policy, 64)
    assert_equals_stock(policy, True)


def test_half_precision_invents_no_ties(models):
    network = tiny.classifier(models.classifier(), "bf16")
    network.model.score.weight.data = torch.eye(32)[:1]
    with network.autocast():
        rewards = network.model.score(torch.tensor([[20.01], [20.05]]).expand(2, 32))
    assert rewards.flatten().tolist() == pytest.approx([20.01, 20.05])
    half, full = (tiny.policy(models.get(), precision)(examples()) for precision in ("bf16", "fp32"))
    assert half.dtype == torch.float32
    assert not torch.equal(half, half.bfloat16().float())
    assert 0 < (half - full).abs().max() < 0.05


@pytest.mark.parametrize("seed", range(30))
def test_trees_buckets_and_batches_hold_every_sequence(seed):
    rng = random.Random(seed)
    sequences = [[rng.randrange(3) for _ in range(rng.randint(1, 6))] for _ in range(rng.randint(1, 12))]
    tree = grow_tree(sequences)
    assert len(tree.ids) == len({tuple(s[:end]) for s in sequences for end in range(1, len(s) + 1)})
    for sequence, places in zip(sequences, tree.places, strict=True):
        assert [(tree.positions[p], tree.ids[p]) for p in places] == list(enumerate(sequence))

    lengths = list(map(len, sequences))
    samples = [Example(s[:2], [s[2:], [1]]) for s in sequences]
    buckets = list(length_buckets(lengths, 4))
    batches = micro_batches(samples, 10, shared=True)
    for groups in (buckets, batches, micro_batches(samples, 10, shared=False), balanced_partition(lengths, 3)):
        assert sorted(n for group in groups for n in group) == list(range(len(sequences)))
    assert all(sum(lengths[bucket[0]] - lengths[n] for n in bucket) <= 4 for bucket in buckets)
    assert all(len(grow_tree(sequences_of([samples[n] for n in batch])).ids) <= 10 for batch in batches)


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2", "llama4_text"])
def test_families_that_stay_padded_train_and_sample(models, tmp_path, family):
    run = jobs.run("p3o", models.get(family), tmp_path, max_steps=1)
    assert run.paths["policy"].startswith("padded forward mode")
    assert run.metrics[0]["grad_norm"] > 0
    assert run.metrics[0]["kl"] == 0
