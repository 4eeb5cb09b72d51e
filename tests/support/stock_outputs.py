"""Comparing our forward modes with the stock model's outputs."""

import random

import torch

from rewardkit.engine.models.forward_check import choose_forward_mode
from rewardkit.engine.tokens.packing import Example


def examples():
    rng = random.Random(0)

    def ids(count):
        return [rng.randrange(5, 250) for _ in range(count)]

    system = ids(4)
    response = ids(6)
    return [
        Example(system + ids(25), [ids(3), ids(17)]),
        Example(system + ids(2), [response, [*response[:2], 7], response, response[:4]]),
        Example(ids(1), [ids(1)]),
    ]


def one_at_a_time(model, is_policy):
    """The oracle: the stock model on each sequence alone."""
    outputs = []
    for example in examples():
        for response in example.responses:
            logits = model(torch.tensor([example.prompt + response])).logits[0]
            outputs.append(
                logits[len(example.prompt) - 1 : -1].log_softmax(-1)[range(len(response)), response]
                if is_policy
                else logits
            )
    return torch.cat(outputs)


def assert_equals_stock(network, is_policy):
    ours = network(examples()).flatten()
    stock = one_at_a_time(network.model, is_policy)
    torch.testing.assert_close(ours, stock, atol=2e-5, rtol=1e-5)
    mix = torch.linspace(-1, 1, len(ours))
    weights = list(network.parameters())
    for actual, expected in zip(*(torch.autograd.grad(tensor @ mix, weights) for tensor in (ours, stock)), strict=True):
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


WINDOWED = {
    "mistral": {"sliding_window": 5},
    "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "gemma2": {"sliding_window": 5, "query_pre_attn_scalar": 1},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma4_text": {},
    "gpt_oss": {"sliding_window": 5},
}


def checked(network):
    assert choose_forward_mode(network, 200) == "shared-prefix forward mode"
    return network


def with_uneven_norms(network):
    torch.manual_seed(1)
    for weight in (tensor for tensor in network.parameters() if tensor.ndim == 1):
        weight.data = weight.data + torch.randn_like(weight) / 4
    return network
