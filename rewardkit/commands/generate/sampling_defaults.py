"""The defaults of a sampling job that depend on its model, or on the command that it is a part of."""

from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from rewardkit.commands.journal import stored_settings
from rewardkit.commands.saved_work import FORMAT_VERSION
from rewardkit.engine.templates.options import KWARGS

#: The default `max_new_tokens` for a hosted model and in rewardkit 0.1.0, and the lowest default for any other model.
BASE_NEW_TOKENS = 256
MEMORY_ADVICE = "Lower --batch-size, --max-new-tokens or --vllm-memory-share."


@dataclass(frozen=True)
class Stage:
    """What a sampling job follows besides its settings. A command that runs one as a stage passes its own."""

    #: The job was begun by rewardkit 0.1.0, whose limits did not depend on the chat template.
    has_legacy_limits: bool = False
    template_date: date | None = None
    #: Whether each row also gets its responses' token counts.
    counts_tokens: bool = False

    def resuming(self, output: Path, afresh: bool) -> "Stage":
        """This stage, with legacy limits if rewardkit 0.1.0 began the unfinished work on `output`."""
        settings = {} if afresh else stored_settings(output, FORMAT_VERSION)
        return replace(self, has_legacy_limits=True) if settings and KWARGS not in settings else self


def set_default_new_tokens(settings: Any, limit: int) -> None:
    """Fill in an unset `max_new_tokens`. It does not count as given, as a given limit can mean a fixed length."""
    if settings.max_new_tokens is None:
        settings.max_new_tokens = limit
        settings.model_fields_set.discard("max_new_tokens")
