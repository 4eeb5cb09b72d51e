"""Sampling from a model whose tokens we handle, after a prompt or from the middle of a response."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

from rewardkit.commands.generate.sampling_defaults import BASE_NEW_TOKENS, Stage, set_default_new_tokens
from rewardkit.commands.saved_work import SavedWork
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Sample, is_one_turn
from rewardkit.engine.distributed.context import DistributedContext, device_of, resolve_precision
from rewardkit.engine.distributed.placement import open_for_sampling
from rewardkit.engine.distributed.processes import ProcessGroup
from rewardkit.engine.models.loading.language_model import check_room, default_max_new_tokens, renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.settings import FORMAT_1_MAX_LENGTH
from rewardkit.generation.backends import Backend
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.generation.settings import DecodingSettings
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.sampled import written
from rewardkit.preference.rows import Row
from rewardkit.rollouts.prompts import encode_prompts
from rewardkit.rollouts.search.settings import SearchSettings

Ids = list[int]
K = TypeVar("K")


class Sampler:
    """Encodes prompts, samples and decodes. Creating one checks the settings, and `open` loads the weights."""

    def __init__(
        self, settings: Any, distributed: ProcessGroup, stage: Stage | None = None, continues: bool = False
    ) -> None:
        """`settings` are those of `generate` or `data label-steps`. An unset `max_new_tokens` is filled in there.

        With `continues`, a prompt's tokens end with its row's `response_prefix`, and a response's text begins with it.
        """
        self.continues = continues
        stage = stage or Stage()
        self.settings = settings
        self.distributed = distributed
        context = DistributedContext()
        self.source = source = ModelSource.of(settings)
        source.use_template(settings)
        if stage.template_date:
            source.template_options = replace(source.template_options, today=stage.template_date)
        default_length = FORMAT_1_MAX_LENGTH if stage.has_legacy_limits else None
        self.max_length = source.max_length(settings.max_length, default_length)
        self.precision = resolve_precision(settings.precision, device_of(source.device))
        self.renderer = renderer_for(source, self.max_length, source.uses_chat_template(settings))
        set_default_new_tokens(settings, max(BASE_NEW_TOKENS, default_max_new_tokens(self.renderer)))
        check_room(settings.max_new_tokens, self.max_length)
        self.sampling = (
            Sampling.of(settings, source.tokenizer)
            if isinstance(settings, DecodingSettings)
            else Sampling(settings.max_new_tokens, settings.temperature)
        )
        self.stop_ids = self.renderer.stop_ids
        self.backend = Backend(settings, source, self.max_length, context)

    def prompts(self, rows: Iterable[Row], drop_counts: DropCounts, room_for: int = 0) -> Iterator[tuple[Row, Ids]]:
        """Each row with its prompt tokens. A prompt that leaves no room for a response is truncated, and counted."""
        encoded = encode_prompts(
            rows, self.renderer, room_for or self.settings.max_new_tokens, drop_counts, self.continues
        )
        return ((encoded_row.row, encoded_row.example.prompt) for encoded_row in encoded)

    def open(self) -> Generator:
        is_local = self.settings.generator == "local"
        policy = open_for_sampling(self.source, self.precision, self.max_length) if is_local else None
        self.generator = self.backend.open(self.renderer.stop_ids, self.precision, policy)
        searches = isinstance(self.settings, SearchSettings) and self.settings.search
        if searches and isinstance(self.generator, LocalGenerator):
            self.generator.cache_prefixes(self.settings.prefix_cache_tokens)
        return self.generator

    def model_tokens(self) -> int | None:
        """The tokens that have gone through the model on all processes, which all call this. vLLM does not say."""
        return (
            sum(self.distributed.gather(self.generator.model_tokens))
            if isinstance(self.generator, LocalGenerator)
            else None
        )

    def sample(self, requests: dict[K, Request], max_new_tokens: int) -> dict[K, list[Completion]]:
        """The completions for each request. The processes divide the work by route, and all get every completion."""
        sampling = replace(self.sampling, max_new_tokens=max_new_tokens)
        ranks_per_engine = self.generator.ranks_per_engine
        shards: list[list[K]] = [[] for _ in range(self.distributed.size // ranks_per_engine)]
        for number, (name, request) in enumerate(requests.items()):
            shards[(number if request.route is None else request.route) % len(shards)].append(name)

        def work(own: Sequence[list[K]]) -> list[list[list[Completion]]]:
            return [
                self.generator.generate([requests[name] for name in names], sampling) if names else [] for names in own
            ]

        groups = self.distributed.map(work, shards, ranks_per_engine) if requests else []
        completions = dict(zip(chain(*shards), chain(*groups), strict=True))
        return {name: completions[name] for name in requests}

    def prefix(self, row: Row) -> str:
        return row.response_prefix or "" if self.continues else ""

    def text(self, row: Row, prompt: Ids, response: Ids) -> str:
        if not (prefix := self.prefix(row)):
            return self.renderer.decode(row.prompt, prompt, response)
        # Some tokenizers drop a leading space from the first token that they decode.
        lead, longer = (self.renderer.decode(row.prompt, [], prompt[-1:] + ids) for ids in ([], response))
        return prefix + longer.removeprefix(lead)

    @property
    def declares_reasoning(self) -> bool:
        return self.renderer.chat and self.renderer.template.reasoning_format is not None

    def parts(self, row: Row, prompt: Ids, text: str) -> dict[str, Any]:
        """A sampled text as rewards get it, `parsed`, and as a file holds it, `written`."""
        if self.prefix(row):
            # A file holds it as raw text, which begins with the prefix.
            return {
                "parsed": self.renderer.parse(self.renderer.render(row.prompt, [], row.meta).prompt, text),
                "written": text,
            }
        parsed = self.renderer.parse(prompt, text)
        # Without a template to put its tags back, a text is written as it continues its prompt.
        return {"parsed": parsed, "written": written(parsed) if parsed and self.declares_reasoning else text}

    def sample_of(self, row: Row, prompt: Ids, text: str, tokens: int, finished: bool) -> Sample:
        """The sample that a reward gets for a sampled text."""
        return replace(
            row.sample(text), finished=finished, tokens=tokens, parsed=self.parts(row, prompt, text)["parsed"]
        )

    def ids_before(self, sample: Sample, row: Row, prompt: Ids, start: int) -> Ids:
        """The tokens with which this model would have written `sample.response_text[:start]`."""
        text = sample.response_text
        if not self.declares_reasoning or not is_one_turn(sample.response) or not (sample.reasoning or "").strip():
            return self.without_tail(row, prompt, self.ids(row, text), len(text) - start)
        # The template has its own tags around reasoning, and may have put the opening one in the prompt.
        ids = self.renderer.response_after(row.prompt, sample.response, row.meta)
        rendered = self.text(row, prompt, ids)
        reasoning = (sample.reasoning or "").strip()
        offset = max(0, start - text.find(reasoning))
        if offset < len(reasoning):
            rendered_start = rendered.find(reasoning) + offset
        else:
            # A step may begin with the closing tag, of which the answer holds nothing.
            rendered_start = len(rendered.rstrip()) - min(len(text[start:].strip()), len(sample.answer.strip()))
        return self.without_tail(row, prompt, ids, len(rendered) - rendered_start)

    def ids(self, row: Row, response: str) -> Ids:
        """The tokens of a response that came as text, with no stop token."""
        lead = "" if self.renderer.chat or isinstance(row.prompt, str) else " "
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        return self.renderer.tokenizer(lead + response, **options)["input_ids"]

    def without_tail(self, row: Row, prompt: Ids, response: Ids, characters: int) -> Ids:
        """The tokens before a response's last `characters`.

        Cutting the text would not do: GPT-2 has one token for a blank line that ends a text, and two for any other.
        """
        length = len(self.text(row, prompt, response)) - characters
        count = bisect_right(range(len(response)), length, key=lambda n: len(self.text(row, prompt, response[: n + 1])))
        return response[:count]


class CachingSampler(Sampler):
    """Saves its completions, so that nothing is sampled twice, even if the job is stopped or its reward changes."""

    def __init__(self, settings: Any, saved: SavedWork, stage: Stage) -> None:
        super().__init__(settings, saved.distributed, stage)
        self.saved = saved

    def sample(self, requests: dict[K, Request], max_new_tokens: int) -> dict[K, list[Completion]]:
        keys = {
            name: f"{digest([request.prompt, request.count, request.seed, max_new_tokens]):016x}"
            for name, request in requests.items()
        }
        groups = {
            name: [Completion(ids, finished=finished) for ids, finished in fields["rollouts"]]
            for name, fields in zip(keys, self.saved.shared(keys.values()), strict=True)
            if fields
        }
        sampled = super().sample({name: requests[name] for name in requests if name not in groups}, max_new_tokens)
        self.saved.put(
            {
                keys[name]: {"rollouts": [(rollout.ids, rollout.finished) for rollout in group]}
                for name, group in sampled.items()
                if not any(rollout.failure for rollout in group)
            }
        )
        return groups | sampled
