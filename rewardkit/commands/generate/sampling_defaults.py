"""What a job that samples takes for the settings that were left open."""

from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from rewardkit.commands.journal import settings_in
from rewardkit.engine.templates.options import KWARGS

#: The limit of a response on a server, the least by default for a model of our own, and that of rewardkit 0.1.0.
FEWEST_NEW_TOKENS = 256


@dataclass(frozen=True)
class Stage:
    """What a job follows besides its settings, as where it is a part of another command."""

    #: The job was begun by rewardkit 0.1.0, whose limits did not depend on the chat template.
    has_first_limits: bool = False
    template_date: date | None = None
    counts_tokens: bool = False

    def resuming(self, output: Path, afresh: bool) -> "Stage":
        """As it is for the job that writes `output`, which may have been begun."""
        earlier = None if afresh else settings_in(output)
        return replace(self, has_first_limits=True) if earlier is not None and KWARGS not in earlier else self


def choose_new_tokens(settings: Any, limit: int) -> None:
    """In place, if it was left open. It does not count as given, as a limit that a user sets means more."""
    if settings.max_new_tokens is None:
        settings.max_new_tokens = limit
        settings.model_fields_set.discard("max_new_tokens")
