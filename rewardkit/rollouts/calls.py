"""The most judge calls that an online run can make."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from rewardkit.core.loading.specs import RewardBuilder
from rewardkit.engine.artifacts.run_files import checkpoints_in, step_of
from rewardkit.engine.tokens.examples import EncodedRow
from rewardkit.engine.training.schedule import Schedule
from rewardkit.engine.training.setup import Setup
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.rows import Row
from rewardkit.rollouts.guidance import Guidance
from rewardkit.rollouts.settings import RolloutSettings


def count_calls(
    calls: CallCount,
    setup: Setup,
    settings: RolloutSettings,
    reward: RewardBuilder,
    monitor: RewardBuilder | None,
    prompts: DiskDataset[EncodedRow],
    held_out: Sequence[EncodedRow],
    guidance: Guidance,
) -> None:
    schedule = Schedule(settings, len(prompts))
    done = steps_done(setup)
    # One comes first: before training, or on resuming if it was interrupted. One ends the run.
    evaluations = 2 + (schedule.steps - 1) // schedule.eval_every - done // schedule.eval_every
    group_size = settings.group_size
    eval_samples = settings.eval_samples or group_size

    def add_training(builder: RewardBuilder, size: int, count: int) -> None:
        groups = ((row, size, count * visits) for row, visits in visits_left(schedule, done, prompts))
        calls.add_unknown(builder, groups, "in training")
        add_further(builder, size, count * settings.added_prompts)

    def add_further(builder: RewardBuilder, size: int, per_step: int) -> None:
        """For prompts that keep the columns of some row, of their step or the one before, and may gain a reference."""
        if per_step and calls.counted(builder).has_judge:
            rows = (row for row, _ in visits_left(schedule, max(0, done - 1), prompts))
            costs = (calls.cost(builder, replace(row, reference=row.reference or "0"), size) for row in rows)
            calls.add_calls(max(costs, default=0) * per_step * (schedule.steps - done), "in training", is_bound=True)

    for name, kind in settings.task_kinds.items():
        add_further(guidance.task_rewards.get(name, reward), group_size, kind.per_step)
    if settings.opponents is None:
        add_training(reward, group_size, 1 + settings.refills + guidance.has_retries)
    elif calls.counted(reward).stand_in.relative:
        add_training(reward, 2, group_size)
    else:
        add_training(reward, group_size + (1 if settings.opponents.is_baseline else group_size), 1)
    if monitor and not held_out:
        add_training(monitor, group_size, 1 + settings.refills)
    for builder in filter(None, (reward, monitor) if held_out else ()):
        size, count = (2, eval_samples) if calls.counted(builder).stand_in.relative else (eval_samples, 1)
        calls.add_unknown(builder, ((prompt.row, size, count * evaluations) for prompt in held_out), "in evaluations")


def steps_done(setup: Setup) -> int:
    """Those that a run which is resumed has taken already."""
    saved = [] if setup.settings.overwrite else checkpoints_in(setup.folder.path / "checkpoints")
    return step_of(saved[-1]) if saved else 0


def visits_left(schedule: Schedule, done: int, prompts: DiskDataset[EncodedRow]) -> Iterator[tuple[Row, int]]:
    """Each row that the remaining steps take, and how often. Whole epochs are multiplied, not walked."""
    length = schedule.steps_per_epoch
    first_whole = min(done + -done % length, schedule.steps)
    epochs = (schedule.steps - first_whole) // length
    loose_steps = (*range(done, first_whole), *range(first_whole + epochs * length, schedule.steps))
    visits = Counter(index for step in loose_steps for index in schedule.batch(step + 1))
    for index in range(len(prompts)) if epochs else visits:
        yield prompts[index].row, epochs + visits[index]
