"""Our cache gives the stock model's numbers: token by token, extended, forked, and replayed as a graph."""

import random

import pytest
import tiny
import torch
from stock_outputs import WINDOWED, checked, with_uneven_norms
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rewardkit.engine.tokens.packing import Example
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local import cuda_graphs, decoding, kv_cache
from rewardkit.generation.local.decoding import CachedDecoder
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.generation.stop_strings import StopStrings


@pytest.fixture(autouse=True)
def short_blocks_and_chunks(monkeypatch):
    monkeypatch.setattr(kv_cache, "CPU_BLOCK_TOKENS", 3)
    monkeypatch.setattr(decoding, "MAX_CHUNK_TOKENS", 4)


def sampled(policy, **options):
    rng = random.Random(0)
    prompts = [[5, 6, *(rng.randrange(80, 250) for _ in range(length))] for length in (9, 0, 25, 0)]
    requests = [Request(prompt, 3, (1, n)) for n, prompt in enumerate(prompts)]
    groups = LocalGenerator(policy, range(40, 65)).generate(requests, Sampling(12, 0.6, **options))
    return [(prompt, completion) for prompt, group in zip(prompts, groups, strict=True) for completion in group]


@pytest.mark.parametrize(
    ("family", "precision", "rank"),
    [
        *((family, "fp32", 0) for family in ("llama", "qwen3", "gpt2", *WINDOWED)),
        *(("qwen2", "bf16", 0), ("llama", "fp32", 2), ("llama", "bf16", 2)),
    ],
)
def test_decoding_gives_the_stock_models_log_probs(models, family, precision, rank):
    policy = tiny.policy(models.get(family, **WINDOWED.get(family, {})), precision)
    if rank:
        policy.add_lora(rank, 4)
        for weight in (weight for weight in policy.parameters() if weight.requires_grad):
            weight.data.normal_(std=0.1)
    responses = sampled(checked(with_uneven_norms(policy)))
    assert len({len(completion.ids) for _, completion in responses}) > 3
    layers = [layer for layer in policy.modules() if isinstance(layer, torch.nn.Linear)]
    assert not any(vars(layer).keys() & {"forward", "joined"} for layer in layers)
    for prompt, completion in responses:
        logits = policy.model(torch.tensor([prompt + completion.ids])).logits[0, len(prompt) - 1 : -1]
        expected = (logits / 0.6).log_softmax(-1)[range(len(completion.ids)), completion.ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4 if precision == "fp32" else 0.1)


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt2", "mistral", "gpt_oss"])
def test_a_cache_can_be_extended_and_its_rows_repeated(models, family):
    policy = checked(tiny.policy(models.get(family, **WINDOWED.get(family, {}))))

    def assert_continues(decoder, rows):
        expected = torch.stack([policy.model(torch.tensor([row])).logits[0, -1] for row in rows])
        torch.testing.assert_close(decoder.logits, expected, atol=1e-4, rtol=1e-4)

    first = [5, 6, 7]
    second = [5, 6, 9, 10, 11]
    result = list(range(20, 31))
    decoder = CachedDecoder(policy, [first, second])
    decoder.extend([result, []])
    assert_continues(decoder, [first + result, second])
    decoder.select(torch.tensor([1, 0, 1]))
    decoder.step(torch.tensor([40, 41, 42]))
    decoder.extend([[50], [51, 52], [53, 54, 55, 56, 57]])
    assert_continues(decoder, [[*second, 40, 50], [*first, *result, 41, 51, 52], [*second, 42, 53, 54, 55, 56, 57]])


class Recording(TorchDispatchMode):
    """As a CUDA graph does, it replays the same operations on the same memory, with no Python in between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operation(*arguments, **options or {})
        self.calls += [] if operation.is_view else [(operation, arguments, options or {}, result)]
        return result

    def replay(self):
        for operation, arguments, options, result in self.calls:
            for recorded, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                if isinstance(recorded, torch.Tensor):
                    recorded.copy_(new)


@pytest.fixture
def graphs(monkeypatch):
    recordings = []

    def capture(work):
        with Recording() as recording:
            output = work()
        recordings.append(recording)
        return recording.replay, output

    monkeypatch.setattr(cuda_graphs, "capture", capture)
    monkeypatch.setattr(cuda_graphs, "GRAPHING_DEVICES", ("cpu",))
    monkeypatch.setattr(cuda_graphs, "_UNCAPTURABLE", set())
    monkeypatch.setattr(kv_cache, "CPU_BLOCK_TOKENS", 16)
    return recordings


def assert_same_responses(actual, expected):
    for (_, completion), (_, expected_completion) in zip(actual, expected, strict=True):
        assert (completion.ids, completion.finished) == (expected_completion.ids, expected_completion.finished)
        assert completion.logprobs == pytest.approx(expected_completion.logprobs, abs=1e-4)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_replayed_steps_sample_what_eager_ones_do(models, request, caplog, family):
    policy = checked(tiny.policy(models.get(family, **WINDOWED.get(family, {}))))
    expected = sampled(policy)
    recordings = request.getfixturevalue("graphs")
    assert_same_responses(sampled(policy), expected)
    assert 2 <= len(recordings) <= 5
    assert not cuda_graphs._UNCAPTURABLE


def test_replayed_steps_keep_the_same_tokens_and_stop_at_the_same_strings(models, request):
    policy = checked(tiny.policy(models.get()))
    options = {"top_p": 0.8, "wants_masks": True, "stop": StopStrings(("e",), tokenizer=tiny.tokenizer())}
    expected = sampled(policy, **options)
    recordings = request.getfixturevalue("graphs")
    actual = sampled(policy, **options)
    assert_same_responses(actual, expected)
    examples = [Example(prompt, [one.ids], vocabulary_masks=[one.vocabulary_mask]) for prompt, one in actual]
    logprobs = [logprob for _, completion in actual for logprob in completion.logprobs]
    assert recordings and policy(examples, 0.6).tolist() == pytest.approx(logprobs, abs=1e-4)


def test_a_step_that_cannot_be_captured_runs_eagerly_with_a_warning(models, request, capsys):
    policy = checked(tiny.policy(models.get()))
    expected = sampled(policy)
    request.getfixturevalue("graphs")
    policy.trunk.norm.register_forward_hook(lambda _, inputs, states: states + 0 * states.max().item())
    assert_same_responses(sampled(policy), expected)
    assert capsys.readouterr().err.count("sampling runs without CUDA graphs") == 1
