"""The CUDA path, as far as a CPU can run it: FlexAttention has no backward pass there."""

import random
from types import SimpleNamespace

import pytest
import tiny
import torch
from stock_outputs import WINDOWED, assert_equals_stock, examples
from torch.nn.attention.flex_attention import create_mask
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.kernels import compiling, elementwise, fused_attention, logprobs
from rewardkit.engine.kernels.attention import Branches, Scores
from rewardkit.engine.kernels.compiling import Kernel
from rewardkit.engine.kernels.fused_attention import BLOCK, KERNEL, Fused
from rewardkit.engine.models.forward_check import choose_forward_mode
from rewardkit.engine.tokens.packing import grow_tree

CPU = torch.device("cpu")
KERNELS = [value for module in (elementwise, logprobs) for value in vars(module).values() if isinstance(value, Kernel)]


@pytest.fixture(autouse=True)
def compiling_on_the_cpu(monkeypatch):
    monkeypatch.setattr(compiling, "COMPILING_DEVICES", ("cpu",))
    monkeypatch.setattr(compiling, "BACKEND", "aot_eager")
    yield
    for kernel in (KERNEL, *KERNELS):
        kernel.reset()
        vars(kernel).pop("_compiled", None)


def dense(mask):
    return create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, device="cpu")[0, 0]


def by_its_definition(query, key, value, score_mod, mask, scale, enable_gqa, return_aux=None):
    assert query.dtype == key.dtype == value.dtype
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = (query @ key.mT).float() * (scale or query.shape[-1] ** -0.5)
    scores = score_mod(scores, None, None, None, None) if score_mod else scores
    places = torch.arange(query.shape[2])
    scores = scores.masked_fill(~mask.mask_mod(None, None, places[:, None], places), -torch.inf)
    output = scores.softmax(-1).to(value.dtype) @ value
    return (output, SimpleNamespace(lse=scores.logsumexp(-1))) if return_aux else output


@pytest.fixture
def with_a_backward_pass(monkeypatch):
    monkeypatch.setattr(fused_attention, "flex_attention", by_its_definition)


@pytest.fixture
def uncompiled(monkeypatch):
    for kernel in (KERNEL, *KERNELS):
        vars(kernel)["_compiled"] = kernel.function


def random_tree(seed, longest=200):
    rng = random.Random(seed)
    sequences = [[]]
    for _ in range(rng.randint(1, 9)):
        stem = rng.choice(sequences)
        added = [rng.randrange(3) for _ in range(rng.randint(1, longest))]
        sequences.append(stem[: rng.randint(0, len(stem))] + added)
    return grow_tree(sequences[1:])


@pytest.mark.parametrize("window", [None, 50, 300])
@pytest.mark.parametrize("seed", range(8))
def test_the_blocks_cover_what_each_token_may_see(seed, window):
    tree = random_tree(seed, longest=500)
    fused = Fused(tree, CPU)
    size = len(tree.ids)
    expected = torch.zeros(size, size, dtype=torch.bool)
    for places in map(torch.tensor, tree.places):
        expected[places[:, None], places] = torch.ones(len(places), len(places)).tril().triu(1 - (window or size)) > 0
    mask = fused.mask(window)
    allowed = dense(mask)
    assert torch.equal(allowed[:size, :size], expected)
    assert not allowed[:size, size:].any()
    blocks = allowed.unflatten(0, (-1, BLOCK)).unflatten(2, (-1, BLOCK)).transpose(1, 2).flatten(2)
    visited = mask.to_dense()[0, 0].bool()
    assert (visited >= blocks.any(2)).all() if window else torch.equal(visited, blocks.any(2))
    for row, count in enumerate(mask.full_kv_num_blocks[0, 0]):
        unmasked = set(mask.full_kv_indices[0, 0, row, :count].tolist())
        assert unmasked == set(blocks[row].all(1).nonzero().flatten().tolist())


def test_no_tensor_of_the_mask_grows_with_the_square_of_the_tokens():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            self.size = max(
                self.size, *(tensor.numel() for tensor in tree_leaves(result) if torch.is_tensor(tensor)), 0
            )
            return result

    tree = grow_tree([[0] * 100 + [response] * 4096 for response in range(1, 17)])
    with Largest() as largest:
        mask = Fused(tree, CPU).mask(1024)
    assert largest.size < 5 * len(tree.ids)
    assert mask.sparsity() > 97


@torch.no_grad()
def test_flex_attention_itself_gives_the_unfused_numbers(monkeypatch):
    monkeypatch.setattr(compiling, "BACKEND", "inductor")
    tree = random_tree(0)
    scores = Scores(0.3, window=150, soft_cap=2.0)
    fused = Fused(tree, CPU)
    size = len(tree.ids)
    assert size > 2 * BLOCK
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, size + fused.padding, 16) for heads in (4, 2, 2)]
    expected = Branches(tree, CPU).attend(*(tensor[:, :, :size] for tensor in inputs), scores)
    torch.testing.assert_close(fused.attend(*inputs, scores)[:, :size], expected, atol=1e-5, rtol=1e-4)
    assert KERNEL.objection is None


@pytest.mark.parametrize(
    ("family", "precision"), [*((name, "fp32") for name in ("qwen3", "gpt2", *WINDOWED)), ("llama", "bf16")]
)
def test_gradients_through_the_mask_are_the_stock_models(models, with_a_backward_pass, uncompiled, family, precision):
    policy = tiny.policy(models.get(family, **WINDOWED.get(family, {})), precision)
    assert choose_forward_mode(policy, 64) == "shared-prefix forward mode, with fused attention"
    policy.precision = "fp32"
    assert_equals_stock(policy, True)


def test_a_layers_kernels_compile_whole_and_pass_their_trials_under_checkpointing(models, with_a_backward_pass):
    policy = tiny.policy(models.get())
    assert Placement(CPU, recompute=True).checked(policy, 64) == "shared-prefix forward mode, with fused attention"
    policy(examples()[:1]).sum().backward()
    assert_equals_stock(policy, True)
    assert [kernel.objection for kernel in (KERNEL, *KERNELS)] == [None] * (1 + len(KERNELS))


def test_a_kernel_that_fails_at_the_start_steps_aside_with_a_warning(models, capsys):
    policy = tiny.policy(models.get("gpt2"))
    assert "with attention not fused, because its kernel failed" in choose_forward_mode(policy, 64)
    assert "attention is not fused" in capsys.readouterr().err
    assert not policy.fused
    assert_equals_stock(policy, True)


def test_a_trial_that_runs_out_of_memory_is_made_again(monkeypatch):
    def out_of_memory():
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(
        compiling, "BACKEND", lambda graph, _: lambda *given: [tensor + 100 for tensor in graph(*given)]
    )
    kernel = Kernel(lambda values: values + 1, "the successor")
    with pytest.raises(torch.OutOfMemoryError):
        kernel(torch.ones(2), plain=out_of_memory)
    assert kernel(torch.ones(2)).tolist() == [2, 2]


@pytest.mark.parametrize("fault", ["outputs", "gradients"])
def test_a_graph_that_is_compiled_later_is_checked_too(monkeypatch, capsys, fault):
    torch._dynamo.reset()  # it remembers which sizes have changed
    graphs = []

    def wrong_the_second_time(graph, inputs):
        graphs.append(graph)
        if len(graphs) == 1:
            return graph
        return lambda *given: [
            2 * tensor - (tensor.detach() if fault == "gradients" else 0) for tensor in graph(*given)
        ]

    monkeypatch.setattr(compiling, "BACKEND", wrong_the_second_time)
    kernel = Kernel(lambda values: values.sin(), "the sine")
    for length in (3, 3, 5, 7):
        values = torch.arange(float(length)).requires_grad_()
        sines = kernel(values)
        torch.testing.assert_close((sines, *torch.autograd.grad(sines.sum(), values)), (values.sin(), values.cos()))
    kernel.reset()
    assert len(graphs) == 2
    assert capsys.readouterr().err.count(f"the sine is not fused, which is slower, because its kernel's {fault}") == 1
