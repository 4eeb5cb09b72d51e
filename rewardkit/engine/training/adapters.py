"""A run's LoRA adapters: which ones a network gets, and their dropout."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from rewardkit.core.console import log
from rewardkit.core.errors import InputError
from rewardkit.core.storage.files import digest
from rewardkit.engine.kernels.overriding import overriding
from rewardkit.engine.models.adapters.layers import TRAINED, adapted_embeddings, layers_with_dropout
from rewardkit.engine.models.experts import warn_of_unadapted_experts
from rewardkit.engine.models.loading.source import ModelSource, seeded
from rewardkit.engine.models.multimodal import without_head
from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.settings import TrainSettings


def adapt(
    network: Network, settings: TrainSettings, source: ModelSource, heads: Sequence[str], is_second: bool
) -> None:
    """Give a network its adapters, if the run trains any. `heads` are trained in full.

    A second model, such as a critic, always gets new ones.
    """
    if source.brings_adapter and not settings.trains_own_adapter and not is_second:
        trained = "new adapters are trained on top" if settings.lora_rank else "the merged weights are trained"
        log.info(f"the model's adapter is merged in, and {trained}")
    if not settings.lora_rank:
        return
    with seeded(settings.seed):
        if settings.trains_own_adapter and not is_second:
            _adopt(network, settings, source, list(heads))
        else:
            network.add_lora(
                settings.lora_rank,
                settings.lora_alpha or 2.0 * settings.lora_rank,
                heads,
                targets=settings.lora_targets,
                is_strict=not is_second,
                lora_dropout=settings.lora_dropout,
                revision=source.revision if source.is_pinned else None,
            )
    warn_of_unadapted_experts(network)
    # DeepSpeed gathers a weight when its own module is called, and these are used in other ways too.
    if settings.strategy == "zero3" and adapted_embeddings(network.model):
        raise InputError("ZeRO-3 cannot train an adapter on the embeddings or the output layer. Use --strategy fsdp.")


def _adopt(network: Network, settings: TrainSettings, source: ModelSource, heads: list[str]) -> None:
    from rewardkit.engine.models.adapters.own_adapter import adopt_adapter

    start = settings.model
    model = network.model
    same_tokens = len(model.get_input_embeddings().weight) == len(start.get_input_embeddings().weight)
    source.keeps_own_adapter = same_tokens and model is not without_head(model)
    if not source.keeps_own_adapter:
        log.warning("the trained adapter will not fit its base alone, so it is saved merged only")
    dropout = start.peft_config[start.active_adapters[0]].lora_dropout
    if dropout and "lora_dropout" not in settings.model_fields_set:
        log.info(f"the adapter's dropout of {dropout:g} is off, as all dropout is unless `lora_dropout` is given")
    network.adapted = [adopt_adapter(model, start, heads, settings.lora_dropout, isinstance(network, Policy))]


@contextmanager
def lora_dropout(models: nn.Module, seed: int, step: int) -> Iterator[None]:
    """Inside, LoRA's dropout is on. Backward passes belong inside too, as they may compute layers again.

    Each pass is seeded by the step and by its own examples. So a resumed run draws the same masks, and so does the
    second reading of a pair that was split.
    """
    layers = layers_with_dropout(models)
    if not layers:
        yield
        return
    networks = {name: module for name, module in models.named_modules() if isinstance(module, Network)}
    device = next(iter(networks.values())).device
    gpus = [device.index] if device.type == "cuda" else []

    def reseed(name: str, _: Network, arguments: tuple[Any, ...]) -> None:
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(digest([seed, step, name, repr(arguments[0])]))

    with torch.random.fork_rng(gpus), ExitStack() as stack:
        for name, network in networks.items():
            stack.enter_context(network.register_forward_pre_hook(partial(reseed, name)))
        for layer in layers:
            # DoRA asks the layer itself whether it is training.
            for module in (layer, layer.lora_dropout[TRAINED]):
                stack.enter_context(overriding(module, "training", True))
        yield
