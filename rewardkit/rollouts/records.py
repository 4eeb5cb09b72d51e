"""What leaves a trajectory's home process: a few numbers for all the others, and a line for `rollouts.jsonl`."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import astuple, replace
from itertools import groupby
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rewardkit.core.storage.files import explaining_disk_faults, to_json
from rewardkit.core.types import Content, Score, Span, as_messages
from rewardkit.engine.artifacts.run_folder import RunFolder
from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.rollouts.trajectory import ENDINGS, Ending, Group, Trajectory

Line = dict[str, Any]
# Bounded before `exp`, so that one wild token cannot make a loss or a gradient infinite.
LARGEST_LOG_RATIO = 20.0
#: The groups of a step whose episodes are also logged token by token, which doubles their size or more.
GROUPS_WITH_TOKENS = 4


def k3(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """An estimate of each token's KL that is never negative: r - 1 - log r, with r = reference / policy."""
    log_ratio = (ref_logprobs - logprobs).clamp(max=LARGEST_LOG_RATIO)
    return (torch.expm1(log_ratio) - log_ratio).clamp(min=0)


class EpisodeSummary(NamedTuple):
    ending: Ending
    turns: int
    tool_calls: int
    tool_errors: int
    returned: float | None
    is_interrupted: bool


class Summary(NamedTuple):
    """A trajectory in the table that all processes share. Its size does not depend on the trajectory's length."""

    #: With no critique, and its spans added up into one.
    score: Score
    spans: int
    squared_step_rewards: float
    length: int
    finished: bool
    is_truncated_in_reasoning: bool
    entropy: float | None
    kl: float | None
    kl_k3: float
    episode: EpisodeSummary | None = None
    is_guided: bool = False
    task: str | None = None


def gather_summaries(distributed: DistributedContext, groups: Sequence[Group]) -> list[list[Summary]]:
    """Of every process's groups, in the order of their prompts."""
    return distributed.concatenate([_summary(member, group.task) for member in group.trajectories] for group in groups)


def _summary(trajectory: Trajectory, task: str | None) -> Summary:
    score = trajectory.score
    step_rewards = [span.reward for span in score.spans]
    reason = score.reason if score.value is None else None
    return Summary(
        score=replace(score, reason=reason, critique=None, spans=[Span(0, 0, sum(step_rewards))]),
        spans=len(step_rewards),
        squared_step_rewards=sum(reward**2 for reward in step_rewards),
        length=trajectory.length,
        finished=trajectory.finished,
        is_truncated_in_reasoning=not trajectory.finished and _ends_in_reasoning(trajectory),
        entropy=_entropy(trajectory),
        kl=_kl(trajectory),
        kl_k3=float(k3(trajectory.old_logprobs, trajectory.ref_logprobs).sum()),
        episode=_episode_summary(trajectory),
        is_guided=trajectory.is_guided,
        task=task,
    )


def _episode_summary(trajectory: Trajectory) -> EpisodeSummary | None:
    if (episode := trajectory.episode) is None:
        return None
    calls = (episode.tool_calls, episode.tool_errors)
    return EpisodeSummary(trajectory.ending, len(trajectory.turns), *calls, episode.returned, episode.is_interrupted)


def _ends_in_reasoning(trajectory: Trajectory) -> bool:
    if trajectory.episode is None:
        return trajectory.parsed is not None and not trajectory.parsed.is_closed
    last = as_messages(trajectory.response, "assistant")[-1]
    return "reasoning_content" in last and not last["content"] and "tool_calls" not in last


def _entropy(trajectory: Trajectory) -> float | None:
    return -float(trajectory.old_logprobs.mean()) if trajectory.turns else None


def _kl(trajectory: Trajectory) -> float | None:
    return trajectory.kl if trajectory.has_reference and trajectory.turns else None


def statistics(summaries: Sequence[Summary]) -> dict[str, Any]:
    """Means over responses. Those of `reward` and its parts are over the responses that have them."""
    values: dict[str, list[float | None]] = {"reward": [summary.score.value for summary in summaries]}
    for summary in summaries:
        for name, value in summary.score.parts.items():
            values.setdefault(f"reward/{name}", []).append(value)
    if any(summary.spans for summary in summaries):
        scored = [summary for summary in summaries if summary.score.value is not None]
        values["step_reward"] = [summary.score.spans[0].reward for summary in scored]
        values["spans"] = [summary.spans for summary in scored]
    values["kl"] = [summary.kl for summary in summaries]
    values["kl_k3"] = [summary.kl_k3 for summary in summaries if summary.kl is not None]
    values["length"] = [summary.length for summary in summaries]
    values["cut_off"] = [not summary.finished for summary in summaries]
    if episodes := [summary.episode for summary in summaries if summary.episode]:
        values["turns"] = [episode.turns for episode in episodes]
        values["tool_calls"] = [episode.tool_calls for episode in episodes]
        values["tool_errors"] = [episode.tool_errors for episode in episodes]
        values |= {f"ending/{name}": [episode.ending == name for episode in episodes] for name in ENDINGS}
    return {name: mean_of_known(column) for name, column in values.items()} | {"failed": values["reward"].count(None)}


def guided_statistics(summaries: Sequence[Summary], discarded: Sequence[Summary]) -> dict[str, Any]:
    """Of the responses that say nothing of how the policy does on its own."""
    values = {"discarded": [summary.score.value for summary in discarded]} if discarded else {}
    for summary in summaries:
        if summary.task or summary.is_guided:
            values.setdefault(f"task/{summary.task}" if summary.task else "guided", []).append(summary.score.value)
    figures: dict[str, Any] = {}
    for name, column in values.items():
        figures |= {f"{name}/responses": len(column), f"{name}/reward": mean_of_known(column)}
        figures[f"{name}/failed"] = column.count(None)
    return figures


def mean_of_known(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def log_lines(
    distributed: DistributedContext, groups: Sequence[Group], step: int, split: str, tokenizer: Any
) -> list[Line]:
    """A line for each of this process's trajectories. Every process calls it."""
    lines = []
    for number, group in zip(distributed.ranges(len(groups))[distributed.rank], groups, strict=True):
        for trajectory in group.trajectories:
            line = {"step": step, "split": split, "group": number, "prompt": group.prompt.row.prompt}
            line |= _response_fields(trajectory)
            if trajectory.is_guided:
                line["guided_prompt"] = trajectory.guided_prompt
            if group.task:
                line["derived_task"] = group.task
            if split == "train" and (staleness := trajectory.staleness(step)):
                line["staleness"] = staleness
            if trajectory.episode:
                line |= _episode_fields(trajectory, group.prompt.row.prompt)
            if trajectory.episode and number < GROUPS_WITH_TOKENS:
                line["sequences"] = decoded_sequences(trajectory, tokenizer)
            lines.append(line)
    return lines


def _response_fields(trajectory: Trajectory) -> Line:
    score = trajectory.score
    line: Line = {"response": trajectory.response, "reward": score.value, "parts": score.parts, "reason": score.reason}
    spans = list(map(astuple, score.spans))
    optional = {"response_fault": score.response_fault, "spans": spans, "critique": score.critique}
    line |= {name: value for name, value in optional.items() if value}
    line |= {"kl": _kl(trajectory), "tokens": trajectory.length, "finished": trajectory.finished}
    if trajectory.parsed:
        line["answer"] = trajectory.parsed.answer
    return line | {"entropy": _entropy(trajectory), "std": score.std}


def _episode_fields(trajectory: Trajectory, prompt: Content) -> Line:
    episode = trajectory.episode
    assert episode
    line: Line = {"ending": trajectory.ending, "turns": len(trajectory.turns)}
    line |= {"tool_calls": episode.tool_calls, "tool_errors": episode.tool_errors}
    if episode.opening != prompt:
        line["opening"] = episode.opening
    if any(turn_rewards := [turn.reward for turn in trajectory.turns]):
        line["turn_rewards"] = turn_rewards
    return line


def decoded_sequences(trajectory: Trajectory, tokenizer: Any) -> list[list[str]]:
    """Each sequence as the model reads it: texts that are context and the policy's own, by turns."""
    example = trajectory.example
    sequences = []
    for ids, mask in zip(example.responses, example.response_masks, strict=True):
        tokens = zip(example.prompt + ids, [False] * len(example.prompt) + mask, strict=True)
        runs = ([token for token, _ in run] for _, run in groupby(tokens, itemgetter(1)))
        sequences.append([tokenizer.decode(run, clean_up_tokenization_spaces=False) for run in runs])
    return sequences


def write_log(distributed: DistributedContext, folder: RunFolder, lines: list[Line]) -> list[Line]:
    """Append every process's lines to `rollouts.jsonl`. The main process gets all of them back, and the others none.

    The others hand theirs over as files in the run's folder, which keeps text off the devices and their links.
    """
    # A new name each time, as a network disk may remember that an old one was gone.
    name = f".rollouts-{uuid.uuid4().hex}.partial" if lines and not distributed.is_main else None
    with distributed.failing_together(), explaining_disk_faults(folder.path):
        if name:
            (folder.path / name).write_text(to_json(lines), encoding="utf-8", errors="backslashreplace")
    names = distributed.gather(name)
    if not distributed.is_main:
        return []
    for part in (folder.path / name for name in names if name):
        lines = lines + json.loads(part.read_bytes())
        part.unlink()
    folder.append("rollouts.jsonl", lines)
    return lines
