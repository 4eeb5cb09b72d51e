"""`align`."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.alignment.settings import OfflineSettings, OnlineSettings
from rewardkit.commands.results import Run
from rewardkit.commands.train.publishing import published
from rewardkit.commands.train.training import run_training
from rewardkit.core.errors import InputError
from rewardkit.core.loading.imports import import_ours
from rewardkit.core.settings import suggestion
from rewardkit.core.storage import output_lock
from rewardkit.judges.calls.counting import CallCount
from rewardkit.reports import call_summaries, summaries

if TYPE_CHECKING:
    from rewardkit.engine.training.setup import Prepared, Setup


def align(algorithm: str, *, model: Any, data: Any, output: Any, **settings: Any) -> Run:
    """Train a policy by a method such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""
    if algorithm not in ALGORITHMS:
        raise InputError(
            f"there is no algorithm {algorithm!r}. Use {', '.join(ALGORITHMS)}.{suggestion(str(algorithm), ALGORITHMS)}"
        )
    command = f"align {algorithm}"
    chosen = ALGORITHMS[algorithm].settings.parse({"model": model, "data": data, "output": output, **settings}, command)
    calls = CallCount(chosen.dry_run)
    if chosen.dry_run:
        output_lock.claim(Path(chosen.output), True, chosen.overwrite)  # to see the answers that a stopped run kept

    def prepare(setup: "Setup") -> "Prepared":
        from rewardkit.alignment import offline, online_run

        trainer = import_ours(f"rewardkit.alignment.{ALGORITHMS[algorithm].trainer}")
        if isinstance(chosen, OnlineSettings):
            return online_run.prepare(setup, chosen, trainer.for_settings(chosen), calls)
        assert isinstance(chosen, OfflineSettings)
        return offline.prepare(setup, chosen, trainer, calls)

    run = published(chosen, lambda: run_training(command, chosen, chosen.validate_row, prepare))
    if not chosen.dry_run:
        return run
    summary = run.summary | calls.summary()
    return Run(summary, summaries.dry_run(summary) + call_summaries.calls(summary), run.output, is_written=False)
