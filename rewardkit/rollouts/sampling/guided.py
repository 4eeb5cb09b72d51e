"""The groups of an algorithm that guides its rollouts: with hints, with retries, and with tasks from the last step."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, TypeVar

import numpy as np

from rewardkit.core.console import WarnOnce
from rewardkit.core.errors import InputError
from rewardkit.core.joining import regroup
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import digest, to_json
from rewardkit.core.types import Content
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.algorithm import Metrics
from rewardkit.preference.rows import Row
from rewardkit.rollouts.guidance import Guidance, Guide
from rewardkit.rollouts.records import gather_summaries
from rewardkit.rollouts.sampling.pending import PendingBatch
from rewardkit.rollouts.sampling.sampler import RngStream
from rewardkit.rollouts.sampling.supply import GroupSupply
from rewardkit.rollouts.trajectory import Group, Trajectory, trajectories_of, with_fields

T = TypeVar("T")
R = TypeVar("R")
#: A task's kind, and the fields of its row, as a checkpoint gives them back.
QueuedTask = tuple[str, dict[str, Any]]


class GuidedSupply(GroupSupply):
    """A step's tasks follow its other prompts, kind by kind."""

    def __init__(self, *supply: Any, guide: Guide, guidance: Guidance, task_rewards: Mapping[str, Reward]) -> None:
        super().__init__(*supply)
        if guidance.has_retries and self.reward.relative:
            raise InputError(f"{self.reward.name} compares responses, so it cannot score a retry apart from its group.")
        self.guide = guide
        self.guidance = guidance
        self.task_rewards = task_rewards
        #: By step. The last step's stay, as a step that fails later on is taken again.
        self.queue: dict[str, list[QueuedTask]] = {}
        self._warn_once = WarnOnce()

    def take(self, prompts: Sequence[EncodedRow], step: int) -> tuple[list[Group], Metrics]:
        self._step = step
        self._too_long = 0
        own = self.guide.step_prompts(list(prompts))
        if not 0 < len(own) <= (most := len(prompts) + self.settings.added_prompts):
            raise InputError(f"`step_prompts` gave {len(own)} prompts. Give 1 to {most}, or raise `added_prompts`.")
        tasks = self.queue.get(str(step), [])
        rows = [Row("prompt", "task", **fields) for _, fields in tasks]
        #: For each of the step's prompts, its kind of task, or None.
        self._kinds = [*[None] * len(own), *(kind for kind, _ in tasks)]
        groups, metrics = super().take([*own, *(self.sampler.encode(row.prompt, row) for row in rows)], step)
        if self.guidance.has_tasks:
            self.queue = {str(step): tasks, str(step + 1): self._derived(groups)}
        too_long = sum(self.distributed.gather(self._too_long))
        if too_long:
            self._warn_once(
                "hints, retries or tasks that do not fit --max-length are left out, and logged as `too_long`"
            )
        return groups, metrics | {"too_long": too_long}

    def _start(self, prompts: Sequence[EncodedRow], stream: tuple[int, ...]) -> PendingBatch:
        local = [(index, prompts[index]) for index in self.distributed.local_range(len(prompts))]
        self._hints = self._each(self._hinted, local, "hints")
        hints = self.distributed.concatenate(self._hints)
        return self.sampler.start(prompts, self.settings.group_size, stream, hints=hints)

    def _hinted(self, numbered: tuple[int, EncodedRow], random: np.random.Generator) -> list[EncodedRow]:
        index, prompt = numbered
        contents = [] if self._kinds[index] else self.guide.hinted_prompts(prompt, random)
        if len(contents) >= self.settings.group_size:
            raise InputError("`hinted_prompts` must leave one response of a group without a hint, to measure it by.")
        return self._fitting(contents, prompt, prompt.row.response_prefix)

    def _scored(self, pending: PendingBatch, step: int) -> list[Group]:
        if self.settings.opponents:
            return super()._scored(pending, step)
        groups = []
        homes = self.distributed.local_range(len(self._kinds))
        for group, hints, index in zip(pending.groups(), self._hints, homes, strict=True):
            hinted = map(partial(_under_plain_prompt, group), group.trajectories, hints)
            # The policy's own come first, as the reference may read only the first of a group.
            groups.append(Group(group.prompt, [*group.trajectories[len(hints) :], *hinted], task=self._kinds[index]))
        scored = []
        for kind in dict.fromkeys(self._kinds):
            reward = self.task_rewards.get(kind or "", self.reward)
            scored += self.sampler.score([group for group in groups if group.task == kind], reward)
        groups = self._with_retries(scored) if self.guidance.has_retries else scored
        is_guided = any(self.distributed.gather(any(member.is_guided for member in trajectories_of(groups))))
        groups = self._with_logprobs(groups, step, recomputes_old=is_guided)
        # The sampler's own log-probs were under another prompt, so no importance weight may be made of them.
        sampled = (one.old_logprobs if one.is_guided else one.sampler_logprobs for one in trajectories_of(groups))
        return with_fields(groups, sampler_logprobs=sampled)

    def _with_retries(self, groups: list[Group]) -> list[Group]:
        prompts = self._each(self._retry_prompts, groups, "retries")
        written = self.sampler.respond(list(chain.from_iterable(prompts)), 1, self._stream("responses"))
        retries = []
        for group, own in zip(groups, regroup(written, prompts), strict=True):
            members = [_under_plain_prompt(group, retry.trajectories[0], retry.prompt) for retry in own]
            retries.append(replace(group, trajectories=members))
        retries = self.sampler.score(retries, self.reward)
        kept = self._each(lambda group, _: group.trajectories and self.guide.kept_retries(group.trajectories), retries)
        kept_ids = set(map(id, chain.from_iterable(kept)))
        others = [group.where(lambda retry: id(retry) not in kept_ids) for group in retries]
        self.discarded = list(chain.from_iterable(gather_summaries(self.distributed, others)))
        return [
            replace(group, trajectories=[*group.trajectories, *(replace(one, has_reference=True) for one in own)])
            for group, own in zip(groups, kept, strict=True)
        ]

    def _retry_prompts(self, group: Group, random: np.random.Generator) -> list[EncodedRow]:
        contents = [] if group.task else self.guide.retry_prompts(group, random)
        if len(contents) > self.settings.group_size:
            raise InputError(f"`retry_prompts` gave {len(contents)} prompts for a group. Give at most `group_size`.")
        return self._fitting(contents, group.prompt, group.prompt.row.response_prefix)

    def _derived(self, groups: list[Group]) -> list[QueuedTask]:
        """Where there are too many of a kind, a random choice of them."""
        tasks = self.distributed.concatenate(chain.from_iterable(self._each(self._tasks_of, groups, "tasks")))
        random = np.random.default_rng([self.settings.seed, *self._stream("queue")])
        shuffled = [tasks[index] for index in random.permutation(len(tasks))]
        limits = self.settings.task_kinds.items()
        return [task for name, kind in limits for task in [one for one in shuffled if one[0] == name][: kind.per_step]]

    def _tasks_of(self, group: Group, random: np.random.Generator) -> list[QueuedTask]:
        row = group.prompt.row
        queued = []
        for task in [] if group.task else self.guide.derive_tasks(group, random):
            if task.kind not in self.settings.task_kinds:
                raise InputError(f"`derive_tasks` gave a task of the kind {task.kind!r}. Add it to `task_kinds`.")
            if self._fitting([task.prompt], group.prompt, prefix=None):
                reference = row.reference if task.reference is None else task.reference
                origin = {"source": row.source, "place": f"a `{task.kind}` task from {row.place}"}
                fields = {"prompt": task.prompt, "reference": reference, "meta": row.meta, **origin}
                queued.append((task.kind, json.loads(to_json(fields))))
        return queued

    def _fitting(self, contents: Iterable[Content], plain: EncodedRow, prefix: str | None) -> list[EncodedRow]:
        """A prompt that lost its start might have lost its hint or its question, so none is truncated."""
        prompts = [self.sampler.encode(content, plain.row, prefix) for content in contents]
        if any(prompt.example.omits_text for prompt in prompts) and not plain.example.omits_text:
            raise InputError(f"{plain.row.where}: the chat template leaves out the added text. Put it in a user turn.")
        self._too_long += sum(prompt.example.is_truncated for prompt in prompts)
        return [prompt for prompt in prompts if not prompt.example.is_truncated]

    def _each(self, hook: Callable[[T, np.random.Generator], R], items: Sequence[T], use: str = "") -> list[R]:
        """`items` has an entry for each prompt whose home this process is."""
        seeds = ([self.settings.seed, *self._stream(use), n] for n in self.distributed.local_range(len(self._kinds)))
        with self.distributed.failing_together():
            return [hook(item, np.random.default_rng(seed)) for item, seed in zip(items, seeds, strict=True)]

    def _stream(self, use: str) -> tuple[int, ...]:
        return (RngStream.GUIDANCE, self._step, digest(use))

    def state_dict(self) -> dict[str, Any]:
        return {"tasks": self.queue} if self.guidance.has_tasks else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.queue = state.get("tasks", {})


def _under_plain_prompt(group: Group, trajectory: Trajectory, guided: EncodedRow) -> Trajectory:
    return replace(trajectory, prompt_ids=group.prompt.example.prompt, guided_prompt=guided.row.prompt)
