"""The errors that users are meant to read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


class RewardkitError(Exception):
    """The base of every error that rewardkit raises on purpose."""


class InputError(RewardkitError, ValueError):
    """Bad data or settings. The message says where the fault is and how to mend it."""


class TemplateError(InputError):
    """A chat template cannot show tools or reasoning. The row is sound, so it is never skipped or penalised."""


class ScoringError(RewardkitError):
    """A reward broke its contract, or failed too often for its scores to be used."""


class TrainingError(RewardkitError):
    """A run cannot go on."""


class GenerationError(RewardkitError):
    """An engine or server could not generate responses."""


class Unavailable(GenerationError):
    """A server was busy, slow or out of reach for one request, through all its retries."""


class InfrastructureError(RewardkitError):
    """Raise it in a tool or an environment for a fault that is not the policy's. The episode is left unscored."""


class EpisodeOver(BaseException):
    """The policy is out of turns or tokens. Like a cancellation, it passes through `except Exception`."""


class BudgetError(RewardkitError):
    """A judge has spent its budget. Its cache holds what that paid for, and a trainer saves a checkpoint first."""


class AuditError(RewardkitError):
    """An audit that was told to fail on a flag has raised one. Its report is written first."""


class StoppedError(RewardkitError):
    """A run was asked to stop, and saved a checkpoint first."""


#: A reward stops the work with these. All processes raise them together, so a trainer can save a checkpoint first.
REWARD_ERRORS = (BudgetError, ScoringError)


def is_out_of_memory(error: BaseException) -> bool:
    phrases = ("out of memory", "can't allocate memory")
    if isinstance(error, RuntimeError):
        return any(phrase in str(error) for phrase in phrases)
    return isinstance(error, MemoryError)


@contextmanager
def explaining_out_of_memory(kind: type[RewardkitError], advice: str | Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cure = advice if isinstance(advice, str) else advice()
        raise kind(f"out of memory ({first_line(error)[:200]}). {cure}") from error


def first_line(error: BaseException) -> str:
    """An outside library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
