"""transformers drops stored weights that its class has no place for. Where they belong to a head, that is an error."""

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rewardkit.core.console import log
from rewardkit.core.errors import InputError

if TYPE_CHECKING:
    from rewardkit.engine.models.loading.source import ModelSource

_SCORING_HEAD = re.compile(r"score|value|v_head|reward|regression|gating|classifier")
_FROM_PRETRAINING = re.compile(r"lm_head|embed_out|output|cls|\w+_predictions|pooler|mtp|visual|vision_\w+")


def refuse_unused_head(source: "ModelSource", trunk: str, fresh: list[str], unused: Iterable[str]) -> None:
    """`trunk` is the prefix of the trunk's weights, and `fresh` names the weights that were newly initialised."""
    dropped = sorted(name for name in unused if _is_of_a_head(name, trunk, source.is_classifier))
    if not dropped:
        return
    name = source.name or "the model"
    new_head = [weight for weight in fresh if not weight.startswith(f"{trunk}.")]
    if new_head and _is_stock_head(source, dropped):
        log.info(f"{name}: its head is for another task, and is not kept")
        return
    lacking = f" It lacks the weights {listed(new_head)}, which that class reads." if new_head else ""
    if getattr(source.config, "auto_map", None) and not source.trust_remote_code:
        cure = "If you have read the code that comes with it and trust it, set `trust_remote_code`."
    else:
        cure = "To score with them, wrap its authors' code in a `function` reward; otherwise, save it without them."
    raise InputError(
        f"{name} holds the head weights {listed(dropped)}, which the class that opens it would not use.{lacking} {cure}"
    )


def refuse_scoring_head(source: "ModelSource") -> None:
    """Refuse to take a checkpoint with a scoring head for a bare language model. Only its weights' names are read."""
    refuse_unused_head(source, "model", [], source.stored_names())


def listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _is_of_a_head(name: str, trunk: str, in_classifier: bool) -> bool:
    """In a classifier, the head is whatever lies outside the trunk and is not left from pretraining.

    A backbone can hold any number of parts that a reward never needs, so there a head is known only by its name.
    """
    module = name.removeprefix(f"{trunk}.").partition(".")[0]
    is_beside_trunk = not name.startswith(f"{trunk}.") and not _FROM_PRETRAINING.fullmatch(module)
    return (in_classifier and is_beside_trunk) or bool(_SCORING_HEAD.search(module))


def _is_stock_head(source: "ModelSource", names: list[str]) -> bool:
    """Whether the stock class of the checkpoint's own task has a place for them all."""
    return not source.published and any(
        set(names) <= set(source.skeleton(task).state_dict())
        for task in ("SequenceClassification", "TokenClassification")
        if any(architecture.endswith(f"For{task}") for architecture in source.architectures)
    )
