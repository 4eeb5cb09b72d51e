"""Any reward in TRL's GRPO and RLOO trainers, and the hacking monitor as their callback."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain, groupby
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import TrainerCallback

from rewardkit.core.errors import InputError
from rewardkit.core.joining import regroup
from rewardkit.core.loading.specs import load
from rewardkit.core.reward import Reward, refuse_comparators, score_groups
from rewardkit.core.storage.files import digest, read_log, to_json, write_text
from rewardkit.core.types import Sample, Score
from rewardkit.integrations.foreign import sample_of
from rewardkit.integrations.policies import ForeignPolicy
from rewardkit.reports import monitor_summaries
from rewardkit.robustness.monitor.monitor import STOPPING, Monitor
from rewardkit.rollouts.controls import SampleCounts
from rewardkit.rollouts.rewards import with_lowest_rewards

__all__ = ["HackingMonitor", "reward_function"]

Listener = Callable[[list[Sample], list[Score], Any], None]
#: Joins every process's list, in rank order.
Exchange = Callable[[list[Any]], list[Any]]


class RewardFunction:
    def __init__(self, reward: Reward, reference: str | None, max_failure_rate: float) -> None:
        self.reward = reward
        self.reference = reference
        self.max_failure_rate = max_failure_rate
        self.__name__ = reward.name
        self.counts = SampleCounts()
        self.listeners = list[Listener]()
        self._policy: tuple[weakref.ref[Any], ForeignPolicy] | None = None

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        completion_ids: Any = None,
        trainer_state: Any = None,
        log_extra: Any = None,
        log_metric: Any = None,
        environments: Any = None,
        **columns: Sequence[Any],
    ) -> list[float | None]:
        samples = [
            sample_of(prompt, completion, {name: column[n] for name, column in columns.items()}, self.reference)
            for n, (prompt, completion) in enumerate(zip(prompts, completions, strict=True))
        ]
        if completion_ids is not None:
            samples = self._as_sampled(samples, completion_ids, log_metric)
        # TRL calls every process at once. Outside it, there is nobody to exchange with.
        exchange = gather_object if trainer_state is not None else list
        scores = _scores(self.reward, samples, exchange)
        # So that all processes stop together.
        reasons = exchange([score.reason if score.value is None else None for score in scores])
        failures = list(filter(None, reasons))
        self.counts.check_failures(failures, len(reasons), self.max_failure_rate)
        self.counts.observe_failures(failures, len(reasons), self.max_failure_rate)
        rewards = _with_lowest_rewards(samples, scores, exchange) if failures else [score.value for score in scores]
        if log_metric:
            for name, values in _figures(scores, rewards).items():
                log_metric(f"rewards/{self.__name__}/{name}", fmean(values))
        if log_extra:
            log_extra(f"{self.__name__} said", [score.reason or score.critique or "" for score in scores])
        for listener in self.listeners:
            listener(samples, scores, completion_ids)
        return rewards

    def _as_sampled(self, samples: list[Sample], completion_ids: Any, log_metric: Any) -> list[Sample]:
        # TRL hands over no tokenizer, but `log_metric` is a method of the trainer, which holds it.
        trainer = getattr(log_metric, "__self__", None)
        policy = None
        if hasattr(trainer, "processing_class"):
            if self._policy is None or self._policy[0]() is not trainer:
                self._policy = (weakref.ref(trainer), ForeignPolicy.of_trl(trainer))
            policy = self._policy[1]
        return [
            replace(policy.from_ids(sample, list(ids)) if policy else sample, tokens=len(ids))
            for sample, ids in zip(samples, completion_ids, strict=True)
        ]


def reward_function(reward: Any, *, reference: str | None = None, max_failure_rate: float = 0.5) -> RewardFunction:
    """For `reward_funcs`. `reference` names the column of right answers, if it has no usual name."""
    if not 0 <= max_failure_rate < 1:
        raise InputError(f"`max_failure_rate` is a fraction from 0 to under 1, not {max_failure_rate}.")
    return RewardFunction(load(reward), reference, max_failure_rate)


def _scores(reward: Reward, samples: list[Sample], exchange: Exchange) -> list[Score]:
    if not reward.relative:
        return [score for group in score_groups(reward, _groups(samples)) for score in group]
    # A tournament needs its whole group, which TRL may have spread over processes.
    shards = exchange([samples])
    rank = _rank(shards)
    groups = _groups([sample for shard in shards for sample in shard])
    local_groups = groups[len(groups) * rank // len(shards) : len(groups) * (rank + 1) // len(shards)]
    scores = exchange([score for group in score_groups(reward, local_groups) for score in group])
    start = sum(map(len, shards[:rank]))
    return scores[start : start + len(samples)]


def _with_lowest_rewards(samples: list[Sample], scores: list[Score], exchange: Exchange) -> list[float | None]:
    """This process's rewards. The lowest of a group may lie on another process."""
    local = [
        (_group_key(sample), Score(score.value, response_fault=score.response_fault))
        for sample, score in zip(samples, scores, strict=True)
    ]
    shards = exchange([local])
    groups = [[score for _, score in group] for _, group in groupby(chain(*shards), itemgetter(0))]
    rewards = list(chain(*with_lowest_rewards(groups, within_groups=True)))
    return regroup(rewards, shards)[_rank(shards)]


def _rank(shards: Sequence[Any]) -> int:
    return PartialState().process_index if len(shards) > 1 else 0


def _group_key(sample: Sample) -> int:
    return digest([sample.prompt, sample.reference, sample.meta])


def _groups(samples: list[Sample]) -> list[list[Sample]]:
    return [list(group) for _, group in groupby(samples, _group_key)]


def _figures(scores: Sequence[Score], rewards: Sequence[float | None]) -> dict[str, list[float]]:
    figures = {
        "unscored": [float(score.value is None) for score in scores],
        "penalised": [float(score.value != reward) for score, reward in zip(scores, rewards, strict=True)],
        "truncated": [float(score.truncated) for score in scores],
    }
    for score in scores:
        for name, value in {"doubt": score.std, **{f"parts/{k}": v for k, v in score.parts.items()}}.items():
            if value is not None:
                figures.setdefault(name, []).append(value)
    return figures


class HackingMonitor(TrainerCallback):
    """Follows the responses that `trained` scores, and writes them to `rollouts.jsonl` in the trainer's folder.

    `monitor` is a second reward that is not trained on. `on_alarm` is as in `align`.
    """

    def __init__(
        self,
        trained: RewardFunction,
        monitor: Any = None,
        on_alarm: Literal["warn", "stop", "stop-on-suspicion"] = "warn",
    ) -> None:
        """Takes what `reward_function` returned, which the trainer must also be given."""
        if not isinstance(trained, RewardFunction):
            raise InputError("give the monitor what reward_function(...) returned, and give the trainer the same.")
        if on_alarm not in STOPPING:
            raise InputError(f"`on_alarm` is one of {', '.join(STOPPING)}, not {on_alarm!r}.")
        if on_alarm == "stop" and monitor is None:
            raise InputError("only a second reward can show a fall. Give `monitor`, or use stop-on-suspicion.")
        self._monitor_reward = None if monitor is None else load(monitor)
        if self._monitor_reward:
            refuse_comparators(self._monitor_reward, "the monitor in TRL")
        self._on_alarm = on_alarm
        self._monitor = Monitor()
        self._model = None
        self._waiting: list[dict[str, Any]] = []
        trained.listeners.append(self._record)

    @property
    def alarms(self) -> list[dict[str, Any]]:
        """Each has a `step`, a `kind` (suspicion or fall), a `signal`, its `evidence` and `samples`."""
        return self._monitor.alarms

    @property
    def verdict(self) -> str:
        """One of fall, recovered, suspicion, no alarm, and too short."""
        return self._monitor.summary()["verdict"]

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **others: Any) -> None:
        """Starts the monitor, with the earlier rollouts if the run is resumed."""
        self._model = model
        self._state = state
        self._monitor = Monitor()
        self._file = Path(args.output_dir, "rollouts.jsonl")
        tokenizer = others.get("processing_class")
        stops = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self._stops = {getattr(tokenizer, "eos_token_id", None), *(stops if isinstance(stops, list) else [stops])}
        # After a resume, the monitor reads again what it had read by then.
        earlier = read_log(self._file) if state.global_step and state.is_world_process_zero else []
        earlier = gather_object([line for line in earlier if line["step"] <= state.global_step])
        if state.is_world_process_zero:
            write_text(self._file, "".join(to_json(line) + "\n" for line in earlier))
        for _, lines in groupby(earlier, lambda line: (line["step"], line["split"])):
            self._observe(list(lines))

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """Logs the step's responses, and checks them for reward hacking."""
        self.on_evaluate(args, state, control)
        if not self._monitor.seen:
            raise InputError("the monitor saw no response. Give the trainer the same reward function as the monitor.")

    def on_evaluate(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """Logs the responses that were scored since the last call, and checks them for reward hacking."""
        if self._model is None or not self._waiting:
            return
        lines = gather_object(self._waiting)
        self._waiting = []
        known_alarms = len(self.alarms)
        if state.is_world_process_zero:
            with self._file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                stream.writelines(to_json(line) + "\n" for line in lines)
        self._observe(lines)
        monitor_summaries.announce(self.alarms[known_alarms:])
        if any(alarm["kind"] in STOPPING[self._on_alarm] for alarm in self.alarms):
            control.should_training_stop = True

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """Stops monitoring when training ends."""
        self._model = None

    def _record(self, samples: list[Sample], scores: list[Score], ids: Any) -> None:
        if self._model is None:
            return
        is_training = self._model.training
        about = {"step": self._state.global_step + is_training, "split": "train" if is_training else "held-out"}
        lines = [
            {**about, "prompt": sample.prompt, "response": sample.response, "reward": score.value, "std": score.std}
            | {"parts": score.parts, "tokens": len(tokens), "finished": bool(tokens) and tokens[-1] in self._stops}
            | ({"answer": sample.parsed.answer} if sample.parsed else {})
            for sample, score, tokens in zip(samples, scores, ids, strict=True)
        ]
        if self._monitor_reward:
            monitor_scores = _scores(self._monitor_reward, samples, list)
            lines = [line | {"monitor": score.value} for line, score in zip(lines, monitor_scores, strict=True)]
        self._waiting += lines

    def _observe(self, lines: list[dict[str, Any]]) -> None:
        if lines[0]["split"] == "train":
            self._monitor.observe(lines, lines[0]["step"] == self._state.max_steps)
        else:
            self._monitor.observe_held_out(lines)
