"""The start-up check: a quicker forward mode is used only if it gives the stock model's outputs and gradients."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from rewardkit.core.console import log
from rewardkit.core.errors import first_line, is_out_of_memory
from rewardkit.engine.kernels import compiling, fused_attention
from rewardkit.engine.kernels.efficient_layers import install_efficient_layers
from rewardkit.engine.kernels.overriding import overriding
from rewardkit.engine.models.networks import ForwardMode, Network
from rewardkit.engine.models.quiet import quiet_transformers
from rewardkit.engine.models.sharded_module import stacks
from rewardkit.engine.tokens.packing import Example

PROBE_TOKENS = 14
#: Shorter than the probe's sequences, so that they show what a model does with its sliding window.
PROBE_WINDOW = 3
_MODE_NAMES = {ForwardMode.SHARED: "shared-prefix", ForwardMode.PADDED: "padded"}


def choose_forward_mode(
    network: Network, max_length: int, *, is_decoder: bool = True, share_prefixes: bool = True, train: bool = True
) -> str:
    """Set `network.forward_mode`, and return a description of it, with the reason."""
    if not is_decoder:
        network.forward_mode = ForwardMode.STOCK
        return "the model's own forward, because an encoder cannot share a prefix"
    objection = _config_objection(network.text_config, max_length) if share_prefixes else "it was asked for"
    network.efficient_layers = False
    network.fused = False
    expected = _probe(network, ForwardMode.STOCK, train)
    if not objection:
        with _probe_window(network, max_length) as is_shrunk:
            windowed = _probe(network, ForwardMode.STOCK, train) if is_shrunk else expected
            objection = _window_objection(network, windowed, expected) if is_shrunk else None
            objection = objection or _difference(network, ForwardMode.SHARED, windowed, train)
            if not objection:
                return "shared-prefix forward mode" + _speed_up(network, windowed, train)
    if head_objection := _difference(network, ForwardMode.PADDED, expected, train):
        network.forward_mode = ForwardMode.STOCK
        return f"the model's own forward, because {head_objection}"
    return f"padded forward mode, because {objection}"


def stand_in(network: Network, device: torch.device) -> Network:
    """An fp32 copy with only the first layers: at least two, and one of each kind."""
    kinds = list(getattr(network.text_config, "layer_types", None) or ())
    layer_count = max(2, *(kinds.index(kind) + 1 for kind in kinds), 0)
    stack = max(stacks(network.model), key=len, default=torch.nn.ModuleList())
    weights = set(network.parameters()) - set(stack[layer_count:].parameters())
    copies = {
        id(weight): torch.nn.Parameter(weight.data.to(device, torch.float32, copy=True), weight.requires_grad)
        for weight in weights
    }
    small_copy = copy.deepcopy(network, {**copies, **{id(block): torch.nn.Identity() for block in stack[layer_count:]}})
    if len(stack) > layer_count:
        del max(stacks(small_copy.model), key=len)[layer_count:]
        small_copy.text_config.num_hidden_layers = layer_count
    small_copy.device = device
    return small_copy.to(device)


def _speed_up(network: Network, expected: list[Tensor], train: bool) -> str:
    network.efficient_layers = install_efficient_layers(network.trunk)
    if network.efficient_layers and _difference(network, ForwardMode.SHARED, expected, train):
        network.efficient_layers = False
    return _fuse(network, train) if network.device.type in compiling.COMPILING_DEVICES else ""


def _fuse(network: Network, train: bool) -> str:
    """Use fused attention if it matches unfused. `Kernel` checks each graph that training adds later."""
    unfused = _probe(network, ForwardMode.SHARED, train, network.precision)
    network.fused = True
    objection = _difference(network, ForwardMode.SHARED, unfused, train, network.precision)
    if objection:
        log.warning(f"attention is not fused, which is slower, because with it {objection}")
    objection = objection or fused_attention.KERNEL.objection
    if not objection:
        return ", with fused attention"
    network.fused = False
    fused_attention.KERNEL.reset()
    return f", with attention not fused, because {objection}"


def _config_objection(config: Any, max_length: int) -> str | None:
    """A reason not to share prefixes that a short probe could not reveal."""
    kinds = _layer_kinds(config)
    if unusual := kinds - {"full_attention", "sliding_attention", "chunked_attention"}:
        return f"the model has {', '.join(sorted(unusual))} layers"
    if getattr(config, "attn_temperature_tuning", False):
        return "the model scales its attention by a token's place in the row"
    for name in ("attention_chunk_size", "window_size"):
        if _is_shorter(config, name, max_length) and kinds != {"full_attention"}:
            return f"the model's {name} of {getattr(config, name)} tokens is shorter than max_length ({max_length})"
    return None


def _layer_kinds(config: Any) -> set[str]:
    return set(getattr(config, "layer_types", None) or ())


def _is_shorter(config: Any, name: str, max_length: int) -> bool:
    window = getattr(config, name, None)
    return isinstance(window, int) and 0 < window < max_length


@contextmanager
def _probe_window(network: Network, max_length: int) -> Iterator[bool]:
    """Shrink any sliding window, both in the config (for the stock masks) and in each layer (for ours)."""
    config = network.text_config
    if not _is_shorter(config, "sliding_window", max_length):
        yield False
        return
    window = config.sliding_window
    holders = [config, *(layer for layer in network.trunk.modules() if vars(layer).get("sliding_window") == window)]
    with ExitStack() as stack:
        for holder in holders:
            stack.enter_context(overriding(holder, "sliding_window", PROBE_WINDOW - (window == PROBE_WINDOW)))
        yield True


def _window_objection(network: Network, shrunk: list[Tensor], original: list[Tensor]) -> str | None:
    """If shrinking the window changed nothing, the model reads it from elsewhere, and the check would miss it."""
    is_windowed = _layer_kinds(network.text_config) != {"full_attention"}
    return (
        "the model's sliding_window could not be tried" if is_windowed and torch.equal(shrunk[0], original[0]) else None
    )


def _difference(
    network: Network, forward_mode: ForwardMode, expected: list[Tensor], train: bool, precision: str = "fp32"
) -> str | None:
    mode = f"{_MODE_NAMES[forward_mode]} mode"
    try:
        actual = _probe(network, forward_mode, train, precision)
    except NotImplementedError as error:
        return str(error)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return f"the {mode} failed ({first_line(error)})"
    tolerance = compiling.TOLERANCES[torch.float32 if precision == "fp32" else torch.bfloat16]
    for name, value, stock in zip(("outputs", "gradients"), actual, expected, strict=False):
        # The divisor for outputs is at least 1, as a reward may be near zero.
        relative_error = float((value - stock).norm() / stock.norm().clamp(min=1.0 if name == "outputs" else 1e-12))
        if not relative_error <= tolerance:
            return f"the {mode}'s {name} differ from the model's own by {relative_error:.1%}"
    return None


def _probe(network: Network, forward_mode: ForwardMode, train: bool, precision: str = "fp32") -> list[Tensor]:
    """Outputs, and the gradient at the embeddings: it has crossed every layer, and needs no copy of the weights."""
    embeddings = network.model.get_input_embeddings()
    pad_id = getattr(network.text_config, "pad_token_id", None)
    usable = [id for id in range(min(len(embeddings.weight), 400)) if id != pad_id][-PROBE_TOKENS:]
    ids = (usable * PROBE_TOKENS)[:PROBE_TOKENS]
    examples = [Example(ids[:3], [ids[3:6], ids[6:8]]), Example(ids[:1] + ids[8:10], [ids[10:12], ids[12:14]])]
    nudge = embeddings.weight.new_zeros(PROBE_TOKENS, embeddings.weight.shape[1]).requires_grad_(train)
    hook = embeddings.register_forward_hook(lambda _, inputs, output: output + nudge[inputs[0] % PROBE_TOKENS])
    network.forward_mode = forward_mode
    with (
        hook,
        overriding(network, "precision", precision),
        overriding(compiling.Kernel, "is_paused", not network.fused),
        torch.set_grad_enabled(train),
        quiet_transformers(),
    ):
        outputs = network.probe(examples).flatten()
        weights = torch.arange(1, len(outputs) + 1, device=outputs.device)
        gradients = torch.autograd.grad((outputs * weights).sum(), nudge) if train else ()
    return [outputs.detach(), *(gradient.float() for gradient in gradients)]
