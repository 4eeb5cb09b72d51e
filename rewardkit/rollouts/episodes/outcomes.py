"""How an episode ended, and what its environment made of it."""

import os.path
import traceback
from contextlib import suppress
from dataclasses import replace
from typing import Any

from rewardkit.core.errors import BudgetError, InfrastructureError, ScoringError, first_line
from rewardkit.core.loading.functions import failed_score
from rewardkit.core.types import Score, as_messages
from rewardkit.rollouts.episodes.session import Session
from rewardkit.rollouts.episodes.tools.calls import is_outage
from rewardkit.rollouts.trajectory import Ending, Episode, Trajectory

_OURS = os.path.dirname(__file__)


def conclude(session: Session, result: Any, error: BaseException | None) -> Trajectory:
    """From what the environment returned or raised. An error that concerns the whole run is raised."""
    if isinstance(error, BudgetError):
        raise error
    if session.error and not isinstance(session.error, InfrastructureError):
        raise session.error
    recording = session.recording
    is_interrupted = error is not None and session.refusal_is_unhandled and not is_outage(error)
    returned = None
    ending: Ending
    if session.error:
        ending = "failed"
        outcome: Score | None = Score(None, str(session.error))
    elif error is not None and not is_interrupted:
        outcome = _blamed(error, has_turns=bool(recording.turns))
        ending = "policy_error" if outcome.response_fault else "failed"
    elif not recording.turns:
        ending = "failed"
        outcome = Score(None, "the environment never asked the policy for a turn")
    else:
        ending = _ending_of(session)
        outcome = Score(0.0) if is_interrupted else _as_score(result)
        ending = "policy_error" if outcome and outcome.response_fault and ending == "finished" else ending
        returned = outcome.value if outcome and not is_interrupted else None
        if session.has_turn_rewards and (outcome := outcome or Score(0.0)).value is not None:
            outcome = replace(outcome, value=outcome.value + sum(turn.reward for turn in recording.turns))
    prompt = session.seat.row.prompt
    episode = Episode(
        opening=prompt if recording.opening in ([], as_messages(prompt, "user")) else recording.opening,
        tools=list(session.tools.values()),
        outcome=outcome,
        returned=returned,
        is_interrupted=is_interrupted and ending == "truncated",
        tool_calls=len(session.call_ids),
        tool_errors=len(session.faulty_call_ids),
    )
    return recording.trajectory(ending, episode)


def _ending_of(session: Session) -> Ending:
    if session.is_out_of_budget or session.has_truncated_turn:
        return "truncated"
    return "policy_error" if session.faulty_call_ids.intersection(session.call_ids[-1:]) else "finished"


def _blamed(error: BaseException, has_turns: bool) -> Score:
    """As for a reward function, an error that unexpected input can cause is the policy's, once it has written any."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OURS)]
    place = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
    is_policy_fault = has_turns and failed_score(error).response_fault and not is_outage(error)
    return Score(None, f"the environment raised {first_line(error)}{place}", response_fault=is_policy_fault)


def _as_score(result: Any) -> Score | None:
    if result is None:
        return None
    if isinstance(result, Score):
        return replace(result, spans=())
    if hasattr(result, "__float__"):
        with suppress(TypeError, ValueError, RuntimeError):
            return Score(result)
    raise ScoringError(f"the environment returned {result!r:.60}. Return one number, a Score or None.")
