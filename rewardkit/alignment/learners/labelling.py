"""`--labeler`: the reward model goes on learning, from labels on pairs of the policy's fresh responses."""

import json
import math
from collections import deque
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from rewardkit.alignment.learners.reward_model import Preference, RewardModelLearner
from rewardkit.core.console import log
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.margins import credit
from rewardkit.core.reward import win_probability
from rewardkit.core.storage.files import read_yaml, to_json
from rewardkit.core.types import Sample, Score
from rewardkit.engine.artifacts.run_files import REWARD_LABELS
from rewardkit.engine.artifacts.run_folder import SUMMARY
from rewardkit.engine.distributed.processes import described
from rewardkit.engine.training.memory.requirements import ModelFootprint
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup, held_rewards
from rewardkit.judges.counting import CallCount
from rewardkit.preference.rows import Row
from rewardkit.reports.summaries import SummaryRows
from rewardkit.rollouts.sampling.sampler import Sampler
from rewardkit.rollouts.scoring import score_samples
from rewardkit.rollouts.trajectory import Group

#: A line of the log of labels.
Label = dict[str, Any]
#: Only the newest labels are trained on again.
REMEMBERED = 10_000
PAIRS_IN_AN_UPDATE = 32
#: A labeler's rate of failure is that on this many pairs, or on a step's if those are more.
RECENT = 32


class LabelledRewardModel(RewardModelLearner):
    """A pair is a group's highest-scoring response, towards which the policy is being pushed, and one of the others."""

    def __init__(self, name: str, setup: Setup, settings: Any, reward: RewardBuilder) -> None:
        super().__init__(name, setup, settings, reward)
        self.labeler_builder = reward_builder(settings.labeler)
        if settings.labeler == settings.monitor:
            log.warning("the monitor is also the labeler, so it cannot show a flaw that the labels teach")
        self.labels: deque[Label] = deque(maxlen=REMEMBERED)
        #: The pairs that the labeler was asked about, those for which it gave no label, and its ties.
        self.asked = 0
        self.failed = 0
        self.tied = 0
        self.recent_failures: list[bool] = []
        self._answers: list[Label | str] = []

    def footprints(self) -> list[ModelFootprint]:
        return super().footprints() + held_rewards(self.labeler_builder)

    def check_run(self, schedule: Schedule, calls: CallCount, visits: Iterable[tuple[Row, int]]) -> None:
        self.steps = schedule.steps
        folder = self.setup.folder
        if folder.finished_steps is not None and self.settings.label_budget:
            spent = read_yaml(folder.path / SUMMARY)["learners"][self.name]["labels"]
            if spent >= self.settings.label_budget:
                raise InputError(
                    f"the finished run has spent {spent:,} labels. To extend it, raise --label-budget too."
                )
        if calls.counted(self.labeler_builder).has_judge:
            costs = [(calls.cost(self.labeler_builder, row, 2), count) for row, count in visits]
            most_calls = sum(cost * count for cost, count in costs) * (1 + self.settings.refills)
            if costs and self.settings.label_budget:
                most_calls = min(most_calls, self.settings.label_budget * max(costs)[0])
            calls.add_calls(most_calls, "for labels", is_bound=True)

    def load(self, policy_sampler: Sampler) -> None:
        self.labeler = self.setup.build(self.labeler_builder)

    def observe(self, groups: list[Group]) -> None:
        pairs = self._pairs_to_label(groups)
        scores = score_samples(self.distributed, self.labeler, pairs)
        self._answers = self.distributed.concatenate(map(self._answer, pairs, scores))
        reasons = [answer for answer in self._answers if isinstance(answer, str)]
        recent = self._recent_with_answers()
        if reasons and len(recent) >= RECENT // 2 and fmean(recent) > self.settings.max_failure_rate:
            raise ScoringError(
                f"the labeler failed on {sum(recent):,} of the last {len(recent):,} pairs ({reasons[0]}). "
                "Mend it, or raise --max-failure-rate."
            )

    def _recent_with_answers(self) -> list[bool]:
        failures = [isinstance(answer, str) for answer in self._answers]
        return (self.recent_failures + failures)[-max(RECENT, len(failures)) :]

    def _pairs_to_label(self, groups: list[Group]) -> list[list[Sample]]:
        """The budget is spread evenly over the run. What a step cannot spend is left to the next."""
        candidates = [ranked for ranked in map(_distinct_by_score, groups) if len(ranked) > 1]
        homes = self.distributed.ranges(len(candidates))
        total = homes[-1].stop
        budget = self.settings.label_budget
        quota = total if budget is None else max(0, math.ceil(budget * self.step / self.steps) - self.asked)
        random = self.random("pairs")
        chosen = set(random.permutation(total)[:quota].tolist())
        draws = random.random(total)
        return [
            [ranked[0], ranked[1 + int(draws[index] * (len(ranked) - 1))]]
            for index, ranked in zip(homes[self.distributed.rank], candidates, strict=True)
            if index in chosen
        ]

    def _answer(self, pair: list[Sample], scores: list[Score]) -> Label | str:
        """A label, or why there is none. A response that makes the labeler fail has lost."""
        first, second = scores
        if first.truncated or second.truncated:
            return "it read only a part"
        if first.value is not None and second.value is not None:
            probability = win_probability(self.labeler, first.value - second.value)
        elif all(score.value is not None or score.response_fault for score in scores) and first.value != second.value:
            probability = float(second.value is None)
        else:
            return first.reason or second.reason or "it gave no score"
        chosen, rejected = map(self.reward.renderer.response_of, pair if probability >= 0.5 else pair[::-1])
        columns = {name: pair[0].meta[name] for name in self.reward.reads if pair[0].meta.get(name)}
        responses = {"prompt": pair[0].prompt, "chosen": chosen, "rejected": rejected}
        verdict = {"p_chosen": max(probability, 1 - probability), "agreement": credit(probability - 0.5)}
        # As it will read back from the log, after a resume.
        return json.loads(to_json({"step": self.step, **responses, **verdict, **columns}))

    def training_samples(self, groups: list[Group]) -> list[Preference]:
        """The new labels, and earlier ones at random, so that each is trained on about `label_replays` times."""
        labelled = [answer for answer in self._answers if not isinstance(answer, str)]
        new = list(filter(_has_a_winner, labelled))
        self.asked += len(self._answers)
        self.failed += len(self._answers) - len(labelled)
        self.tied += len(labelled) - len(new)
        self.recent_failures = self._recent_with_answers()
        self.setup.folder.append(REWARD_LABELS, labelled)
        self.labels += new
        self.metrics = {"labels": self.asked, "agreement": fmean(label["agreement"] for label in new) if new else None}
        replay_count = len(new) * (self.settings.label_replays - 1)
        replays = self.random("replays").integers(len(self.labels) or 1, size=replay_count)
        labels = new + [self.labels[index] for index in replays]
        return [self._preference(labels[index]) for index in self.distributed.local_range(len(labels))]

    def _preference(self, label: Label) -> Preference:
        chosen, rejected = (Sample(label["prompt"], label[side], meta=label) for side in ("chosen", "rejected"))
        return self.preference(chosen, rejected, label["p_chosen"])

    def minibatch_count(self, samples: int) -> int:
        return math.ceil(samples / PAIRS_IN_AN_UPDATE)

    def state_dict(self) -> dict[str, Any]:
        counts = {
            "asked": self.asked,
            "failed": self.failed,
            "tied": self.tied,
            "recent_failures": self.recent_failures,
        }
        return super().state_dict() | counts

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.asked = state["asked"]
        self.failed = state["failed"]
        self.tied = state.get("tied", 0)
        self.recent_failures = state["recent_failures"]
        self.labels.clear()
        if self.asked > self.failed and self.distributed.is_main:
            with (self.setup.folder.path / REWARD_LABELS).open(encoding="utf-8") as lines:
                self.labels += filter(_has_a_winner, map(json.loads, lines))
        self.labels = self.distributed.broadcast(self.labels)

    def summary(self) -> dict[str, Any]:
        counts = {"labels": self.asked, "failed": self.failed, "tied": self.tied}
        return counts | {"labeler": described(self.labeler, self.distributed)}

    def findings(self) -> SummaryRows:
        budget = f" of a budget of {self.settings.label_budget:,}" if self.settings.label_budget else ""
        unused = f"{self.tied:,} tied and {self.failed:,} failed, and were not trained on"
        return [("Labels", f"{self.asked:,} pairs{budget}; {unused}. They are in {REWARD_LABELS}")]


def _has_a_winner(label: Label) -> bool:
    """A verifier ties any two right answers. Training on that would erase all else that the reward model knows."""
    return label["p_chosen"] > 0.5


def _distinct_by_score(group: Group) -> list[Sample]:
    """The responses that were scored, each once, the highest first."""
    scored = [trajectory for trajectory in group.trajectories if trajectory.score.value is not None]
    distinct = {to_json(trajectory.response): trajectory for trajectory in scored}
    ranked = sorted(distinct.values(), key=lambda trajectory: -(trajectory.score.value or 0.0))
    return [trajectory.sample(group.prompt.row) for trajectory in ranked]
