"""What a user's code sees of a run while it trains. This file must stay free of torch."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any


class TrainingState:
    """The run, as a `Callback` sees it. Only the training loop makes one."""

    def __init__(self, step: int, steps: int, output: Path, tokenizer: Any, fetch_model: Callable[[], Any]) -> None:
        """Only the training loop calls this."""
        #: The steps that are done, and the steps that are planned.
        self.step = step
        self.steps = steps
        self.output = output
        self.tokenizer = tokenizer
        self.is_stopping = False
        self._fetch_model = fetch_model

    @cached_property
    def model(self) -> Any:
        """The transformers model that is being trained, to read and not to change.

        Where its weights are sharded, it is a copy on the CPU, which is gathered now.
        """
        return self._fetch_model()

    def stop(self) -> None:
        """End the run after this step. It is evaluated, saved and reported as any finished run is."""
        self.is_stopping = True


class Callback:
    """Subclass it, and pass an instance in `callbacks`. With several processes, only the first calls it."""

    def on_step(self, metrics: dict[str, Any], state: TrainingState) -> None:
        """Called after each step, with its line of `metrics.jsonl`."""

    def on_evaluation(self, metrics: dict[str, Any], state: TrainingState) -> None:
        """Called after each evaluation on held-out data, with its line of `evaluations.jsonl`."""
