"""A metric of the `evaluate` library as a reward."""

import threading
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

from pydantic import Field

from rewardkit.core.errors import InputError, ScoringError, first_line
from rewardkit.core.loading.extras import require
from rewardkit.core.loading.functions import failed_score
from rewardkit.core.loading.specs import Builder, Origin, Spec
from rewardkit.core.reward import Reward
from rewardkit.core.types import Sample, Score
from rewardkit.verifiers.references import reference_of


class MetricSpec(Spec):
    """A metric of the `evaluate` library, used as a reward."""

    path: Any = Field(description="The metric's name or path, as `evaluate.load` takes it.")
    config_name: str | None = Field(None, description="The metric's configuration, as `evaluate.load` takes it.")
    key: str | None = Field(None, description="Which of the metric's results is the value.")
    options: dict[str, Any] = Field({}, description="Further arguments of the metric's `compute`.")

    def builder(self, origin: Origin) -> Builder:
        if not isinstance(self.path, str):
            if self.config_name:
                raise InputError("`config_name` has no effect on a metric that is already loaded. Remove it.")
            return lambda: MetricReward(self.path, self)
        require("evaluate", "evaluate", "a reward of type metric")
        import evaluate

        try:
            metric = evaluate.load(origin.locate(self.path), self.config_name, keep_in_memory=True)
        except Exception as error:
            raise InputError(f"cannot load the metric {self.path} ({first_line(error)}). Check its name.") from error
        return lambda: MetricReward(metric, self)


class MetricReward(Reward):
    """Scores each response as a data set of one row, as most metrics give only a mean."""

    reads = ("answer",)

    def __init__(self, metric: Any, spec: MetricSpec) -> None:
        self.metric = metric
        self.spec = spec
        self.name = spec.key or metric.name
        self._lock = threading.Lock()
        self._schemas = metric.features if isinstance(metric.features, list) else [metric.features]
        if unknown := set(self._schemas[0]) - {"predictions", "references", "prompts", "sources"}:
            raise InputError(f"the metric {metric.name} needs {', '.join(sorted(unknown))}, which a sample lacks.")

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        with self._lock:
            return list(map(self._score_one, samples))

    def describe(self) -> dict[str, Any]:
        return {"name": self.name, "metric": self.metric.name, **self.spec.model_dump(exclude={"name", "path"})}

    def _score_one(self, sample: Sample) -> Score:
        reference = reference_of(sample)
        inputs = {"predictions": sample.response_text, "references": self._as_metric_expects(reference)}
        inputs |= dict.fromkeys(("prompts", "sources"), sample.prompt_text)
        if "references" in self._schemas[0] and reference is None:
            return Score(None, "the row has no `reference`")
        try:
            results = self.metric.compute(**{name: [inputs[name]] for name in self._schemas[0]}, **self.spec.options)
        except Exception as error:
            # A failed call leaves its row in the metric, where the next one would find it.
            self.metric.writer = self.metric.buf_writer = None
            return failed_score(error)
        parts = _numbers(results)
        key = self.spec.key or (next(iter(parts)) if len(parts) == 1 else self.metric.name)
        if key not in parts:
            raise ScoringError(f"{self.metric.name} gives {', '.join(parts) or 'no number'}. Choose with `key`.")
        return Score(parts[key], parts=parts if len(parts) > 1 else {})

    def _as_metric_expects(self, reference: Any) -> Any:
        """The reference as text or in a list, where the metric's schema demands that."""
        features = [schema["references"] for schema in self._schemas if "references" in schema]
        is_text = any(getattr(getattr(feature, "feature", feature), "dtype", None) == "string" for feature in features)
        reference = str(reference) if is_text and isinstance(reference, Real) else reference
        only_lists = all(hasattr(feature, "feature") for feature in features)
        return [reference] if only_lists and not isinstance(reference, list) else reference


def _numbers(results: Mapping[str, Any]) -> dict[str, float]:
    single = {
        name: value[0] if isinstance(value, list) and len(value) == 1 else value for name, value in results.items()
    }
    return {name: float(value) for name, value in single.items() if isinstance(value, Real)}
