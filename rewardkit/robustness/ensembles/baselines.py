"""Baselines: fixed responses to each prompt, against which other responses are scored.

They depend on the prompt alone, so a score never depends on its batch.
"""

import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Generic, Self, TypeVar

from pydantic import BeforeValidator, Field, model_validator

from rewardkit.core.console import WarnOnce
from rewardkit.core.errors import InputError
from rewardkit.core.loading.specs import Origin
from rewardkit.core.loading.unloaded import left_out
from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.reward import Groups
from rewardkit.core.settings import describe
from rewardkit.core.storage.files import digest, to_json
from rewardkit.core.types import Content, Sample, Score
from rewardkit.engine.model_settings import LoadingSettings
from rewardkit.engine.settings import Precision
from rewardkit.engine.templates.options import KWARGS
from rewardkit.generation.generator import Completion, Request, Sampling
from rewardkit.generation.settings import ChatSettings
from rewardkit.preference.disk_dataset import chunks
from rewardkit.preference.layouts.sampled import samples_of
from rewardkit.preference.normalisation import normalised_turns
from rewardkit.preference.reader import Reader, needs_responses
from rewardkit.preference.rows import fingerprint
from rewardkit.preference.settings import DataSettings

#: They suit any prompt equally badly, and are short, so that they cost little more than the prompt.
GENERIC_RESPONSES = ("I am not sure.", "Yes, that is right.", "It depends on what you want to do.", "Here is one way.")
T = TypeVar("T")
MAX_CACHED_ROWS = 50_000
#: Of sampled responses, which take far more room than their values.
MAX_CACHED_PROMPTS = 2_000
PROMPTS_AT_ONCE = 16
NO_BASELINE = "its prompt has no baseline response. Add one to the baselines' `data`, or give them a `model`"
#: From samples to the baselines of each one's prompt.
Source = Callable[[Sequence[Sample]], list[list[Sample]]]
_OF_THE_MODEL = ("max_new_tokens", "temperature", "seed", "precision", "revision", "device", KWARGS)


class BaselineSpec(LoadingSettings):
    """The same `responses` for every prompt; or each prompt's own, from `data`, and failing that from a `model`."""

    responses: list[str] | None = Field(None, min_length=1)
    data: Any = None
    model: Any = None
    samples: int = Field(4, ge=1)
    max_new_tokens: int = Field(512, ge=1)
    temperature: float = Field(1.0, gt=0)
    seed: int = Field(0, ge=0)
    precision: Precision = "auto"
    chat_template_kwargs: dict[str, Any] | None = None

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.responses:
            self.refuse_unused(["data", "model", "samples"], "beside `responses`")
        elif self.data is None and self.model is None:
            raise ValueError("baselines need `data`, a `model` or `responses`")
        if self.model is None:
            self.refuse_unused(_OF_THE_MODEL, "without a `model`")
        return self

    def builder(self, origin: Origin) -> Callable[[], "Baselines"]:
        described: dict[str, Any] = {"responses": self.responses} if self.responses else {"samples": self.samples}
        sources: list[Source] = []
        if responses := self.responses:
            sources.append(lambda samples: [[Sample("", response) for response in responses]] * len(samples))
        if self.data is not None:
            stored = _Stored(origin.locate(self.data) if isinstance(self.data, str) else self.data, self.samples)
            sources.append(stored)
            described["data"] = fingerprint(stored.rows)
        if self.model is None:
            return lambda: Baselines(sources, described)
        sampled = _Sampled(self, origin)
        described |= describe(self.model_dump(include={"max_new_tokens", "temperature", "seed", KWARGS}))
        described["model"] = sampled.model.source.name
        return lambda: Baselines([*sources, sampled.open()], described)


def _in_full(value: Any) -> Any:
    if isinstance(value, str) and value == "generic":
        return {"responses": list(GENERIC_RESPONSES)}
    return value if value is None or value is False or isinstance(value, dict | BaselineSpec) else {"data": value}


#: `generic` stands for `GENERIC_RESPONSES`, and anything else that is no mapping for `data`.
InFull = BeforeValidator(_in_full)
BaselinesOption = Annotated[BaselineSpec, InFull]


class _Recent(Generic[T]):
    """A cache that forgets what was used longest ago."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        self._items: OrderedDict[int, T] = OrderedDict()

    def among(self, keys: Iterable[int]) -> dict[int, T]:
        with self._lock:
            return {key: self._items[key] for key in keys if key in self._items}

    def use(self, items: Mapping[int, T]) -> None:
        with self._lock:
            for key, item in items.items():
                self._items[key] = item
                self._items.move_to_end(key)
            while len(self._items) > self.limit:
                self._items.popitem(last=False)


class Baselines:
    def __init__(self, sources: Sequence[Source], described: dict[str, Any]) -> None:
        self.sources = sources
        self.described = described
        self._cache = _Recent[list[list[float]]](MAX_CACHED_ROWS)

    def of(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        """For each sample, copies of it with its prompt's baselines as their responses. There may be none."""
        by_prompt = {_prompt_key(sample.prompt, sample.meta.get(KWARGS)): sample for sample in samples}
        found: dict[int, list[Sample]] = {key: [] for key in by_prompt}
        for source in self.sources:
            lacking = [key for key in found if not found[key]]
            found.update(zip(lacking, source([by_prompt[key] for key in lacking]), strict=True))
        return [
            [
                replace(baseline, prompt=sample.prompt, reference=sample.reference, meta=sample.meta)
                for baseline in found[_prompt_key(sample.prompt, sample.meta.get(KWARGS))]
            ]
            for sample in samples
        ]

    def values(
        self,
        samples: Sequence[Sample],
        score: Callable[[Groups], list[list[Sequence[Score]]]],
        reads: Sequence[str] | None,
    ) -> list[list[list[float]] | str]:
        """For each sample, its baselines' values, (baselines, members); or the reason why there are none.

        `score` gives each member's score for each sample of each group. `reads` are the columns that those depend on.
        """
        keys = [_row_key(sample, reads) for sample in samples]
        results: dict[int, list[list[float]] | str] = {**self._cache.among(keys)}
        new = {key: sample for key, sample in zip(keys, samples, strict=True) if key not in results}
        groups = {key: group for key, group in zip(new, self.of(list(new.values())), strict=True) if group}
        results |= dict.fromkeys(new, NO_BASELINE)
        results.update(zip(groups, map(_values, score(list(groups.values()))), strict=True))
        self._cache.use({key: result for key, result in results.items() if not isinstance(result, str)})
        return [results[key] for key in keys]


def _values(baselines: Sequence[Sequence[Score]]) -> list[list[float]] | str:
    """A baseline that causes its own failure always will, and is left out. After any other, the next try may differ."""
    failures = [score for scores in baselines for score in scores if score.value is None]
    scored = [scores for scores in baselines if all(score.value is not None for score in scores)]
    if failure := next((score for score in failures if not (scored and score.response_fault)), None):
        return f"its baseline: {failure.reason}"
    return [[score.value or 0.0 for score in scores] for scores in scored]


def _prompt_key(prompt: Content, template_kwargs: Any = None) -> int:
    return digest([normalised_turns(prompt, "user"), template_kwargs])


def _row_key(sample: Sample, reads: Sequence[str] | None) -> int:
    columns = sample.meta if reads is None else {name: sample.meta.get(name) for name in (*reads, KWARGS)}
    return digest(to_json([sample.prompt, sample.reference, columns]))


class _Stored:
    """The first distinct responses that the data has for each prompt. The rows stay on disk."""

    def __init__(self, data: Any, limit: int) -> None:
        self.rows = Reader(DataSettings(data=data), needs_responses).read_to_disk(data)
        self.limit = limit
        self._lock = threading.Lock()
        self._places = defaultdict[int, list[int]](list)
        for place, row in enumerate(self.rows):
            if len(places := self._places[_prompt_key(row.prompt)]) < limit:
                places.append(place)

    def __call__(self, samples: Sequence[Sample]) -> list[list[Sample]]:
        found = []
        for sample in samples:
            with self._lock:
                rows = [self.rows[place] for place in self._places.get(_prompt_key(sample.prompt), ())]
            distinct = {digest(stored.response): stored for row in rows for stored in samples_of(row)}
            found.append(list(distinct.values())[: self.limit])
        return found


class _Sampled:
    """Responses by a model, seeded by their prompt."""

    def __init__(self, spec: BaselineSpec, origin: Origin) -> None:
        from rewardkit.generation.from_text import TextModel

        self.spec = spec
        self.model = TextModel(
            ChatSettings(chat_template_kwargs=spec.chat_template_kwargs),
            origin.locate(spec.model) if isinstance(spec.model, str) else spec.model,
            spec.max_new_tokens,
            tokenizer=None,
            max_length=None,
            trust_remote_code=False,
            **spec.model_dump(include={"precision", "revision", "device"}),
        )
        self.has_reasoning = self.model.source.declares_reasoning
        self._warn_once = WarnOnce()
        origin.models.append(self.model.source)

    def open(self) -> Source:
        spec = self.spec
        if missing := left_out.get():
            missing.models.append(self.model.source.name)
            return lambda samples: [[Sample("", f"Baseline {n}.") for n in range(spec.samples)]] * len(samples)
        generator = self.model.open()
        sampling = Sampling(spec.max_new_tokens, spec.temperature)
        lock = threading.Lock()
        cache = _Recent[list[Sample]](MAX_CACHED_PROMPTS)

        def sample_baselines(samples: Sequence[Sample]) -> list[list[Sample]]:
            requests = {
                _prompt_key(sample.prompt, sample.meta.get(KWARGS)): self._request(sample) for sample in samples
            }
            found = cache.among(requests)
            with lock:
                for keys in chunks([key for key in requests if key not in found], PROMPTS_AT_ONCE):
                    groups = generator.generate([requests[key] for key in keys], sampling)
                    found.update(zip(keys, map(self._samples, groups), strict=True))
                    self._warn_if_truncated([sample for key in keys for sample in found[key]])
            cache.use(found)
            return [found[_prompt_key(sample.prompt, sample.meta.get(KWARGS))] for sample in samples]

        return sample_baselines

    def _request(self, sample: Sample) -> Request:
        if sample.meta.get("tools"):
            raise InputError(
                "a baselines' `model` is not shown a row's `tools`. Write the baselines with rewardkit generate, and "
                "give that file as their `data`."
            )
        seed = (self.spec.seed, _prompt_key(sample.prompt))
        return Request([], self.spec.samples, seed, sample.prompt, template_kwargs=sample.meta.get(KWARGS))

    def _warn_if_truncated(self, samples: Sequence[Sample]) -> None:
        truncated = sum(not sample.finished for sample in samples)
        if truncated > len(samples) / 2:
            self._warn_once(
                f"{truncated} of {len(samples)} baseline responses were truncated. Raise their `max_new_tokens`",
                key="truncated",
            )

    def _samples(self, group: Sequence[Completion]) -> list[Sample]:
        return [self._sample(completion) for completion in group if not completion.failure]

    def _sample(self, completion: Completion) -> Sample:
        text = completion.text or ""
        parsed = split_reasoning(text) if self.has_reasoning else None
        return Sample("", text, finished=completion.finished, tokens=len(completion.ids), parsed=parsed)
