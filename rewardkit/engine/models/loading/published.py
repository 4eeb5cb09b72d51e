"""Recognising reward models that are not stock classifiers."""

from collections.abc import Callable, Collection
from enum import Enum
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from torch import nn
from transformers import CONFIG_MAPPING

if TYPE_CHECKING:
    from rewardkit.engine.models.loading.source import ModelSource

TWO_LAYER_HEAD = ("score.0.weight", "score.0.bias", "score.2.weight", "score.2.bias")
#: An architecture whose head `type: process` builds.
QWEN_PROCESS = "Qwen2ForProcessRewardModel"
_TWO_LAYER_ARCHITECTURES = ("Qwen2ForRewardModel", "INFORMForSequenceClassification")


class Published(Enum):
    OPENRLHF = "a linear head on a stock decoder"
    TWO_LAYERS = "a head of two layers on a stock decoder"
    OWN_CODE = "a class in the model's own code"


#: These can score but not be trained, as no stock class can hold their heads.
ONLY_SCORE = (Published.TWO_LAYERS, Published.OWN_CODE)


def recognise(
    name: str, config: Any, architectures: list[str], stored_names: Callable[[], Collection[str]]
) -> Published | None:
    """The model's kind, or None for a stock one. `stored_names` may download weights, so it is called last."""
    # INF-ORM comes with no code: its authors' class is on its model card, and they choose it by the model's name.
    is_named = set(architectures) & set(_TWO_LAYER_ARCHITECTURES) or "inf-orm" in PurePath(name).name.lower()
    if is_named and config.model_type in CONFIG_MAPPING and set(TWO_LAYER_HEAD) <= set(stored_names()):
        return Published.TWO_LAYERS
    if own_class(config, architectures):
        return Published.OWN_CODE
    return Published.OPENRLHF if "RewardModel" in architectures else None


def own_class(config: Any, architectures: list[str]) -> str | None:
    """The `module.Class` that saved a reward model, unless it is named for a stock task and so loads like one."""
    for auto, reference in (getattr(config, "auto_map", None) or {}).items():
        name = str(reference).rpartition(".")[2]
        # Backbones are listed under AutoModel too.
        gives_rewards = auto == "AutoModelForSequenceClassification" or (auto == "AutoModel" and "Reward" in name)
        is_other = name.endswith("ForSequenceClassification") or name == QWEN_PROCESS
        if gives_rewards and name in architectures and not is_other:
            return reference
    return None


def adopt_value_head(source: "ModelSource", model: Any, fresh: list[str], unused: list[str]) -> None:
    """Load OpenRLHF's head as the stock class's `score`, and remove it from both lists."""
    head = f"{getattr(source.config, 'value_head_prefix', 'value_head')}.weight"
    if head in unused and "score.weight" in fresh and model.config.num_labels == 1:
        model.score.weight = nn.Parameter(source.stored_weights([head])[0])
        fresh.remove("score.weight")
        unused.remove(head)
