"""`align`."""

from pathlib import Path
from typing import Any

from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.commands.config import with_config
from rewardkit.commands.results import Run
from rewardkit.commands.train.publishing import published
from rewardkit.commands.train.training import run_training
from rewardkit.core import trl_keys
from rewardkit.core.storage import output_lock
from rewardkit.engine.settings import RunSettings
from rewardkit.reports import call_summaries, summaries


def align(
    algorithm: Any, *, model: Any = None, data: Any = None, output: Any = None, config: Any = None, **settings: Any
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores.

    They override `config`: a file or a mapping of our settings or TRL's, or a config object of TRL's.
    """
    settings_class = ALGORITHMS.resolve(algorithm)
    command = f"align {algorithm if isinstance(algorithm, str) else settings_class.__name__}"
    flags = {"model": model, "data": data, "output": output, **settings}
    trl_trainer = algorithm if algorithm in trl_keys.TRAINERS else None
    parsed = settings_class.parse(with_config(config, flags, settings_class.model_fields, trl_trainer), command)
    assert isinstance(parsed, RunSettings)
    if parsed.dry_run:
        output_lock.begin_dry_run()
        output_lock.claim(Path(parsed.output), True, parsed.overwrite)  # to see the answers that a stopped run kept
    run = published(parsed, lambda: run_training(command, parsed))
    if not parsed.dry_run:
        return run
    rows = summaries.dry_run(run.summary) + call_summaries.calls(run.summary)
    return Run(run.summary, rows, run.output, is_written=False)
