"""The policy of `audit --model`: it samples as `generate` does, and gives log-probs."""

import os.path
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from typing import Any

import torch

from rewardkit.commands.diagnose.settings import POLICY_SETTINGS, AuditSettings
from rewardkit.commands.generate import episodes
from rewardkit.commands.generate.sampling import Sampler
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.core.types import Sample, as_messages
from rewardkit.engine.distributed.processes import ProcessGroup
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.tokens.responses import by_response
from rewardkit.generation.generator import Request
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.robustness.audit.policy_samples import Cut, Rollout, last_turn_of
from rewardkit.rollouts.episodes.runner import EpisodeRunner
from rewardkit.rollouts.episodes.session import Seat

#: A whole sentence's probability would be that of one wording. Its opening stands for the kind of text.
DEPARTURE_TOKENS = 4
#: A forced answer may be this much longer than the policy's own: enough for another answer, too little to reason.
SPARE_TOKENS = 4


class LocalPolicy:
    """Creating one checks the settings, and `opened` loads the weights."""

    def __init__(self, settings: AuditSettings, distributed: ProcessGroup) -> None:
        given = {name: getattr(settings, name) for name in POLICY_SETTINGS if name in settings.model_fields_set}
        # `output` is required there, and nothing is written to it.
        fixed = {"model": settings.model, "data": settings.data, "output": "unused", "group_size": settings.group_size}
        self.settings = GenerateSettings.parse(given | fixed, "audit")
        self.seed = settings.seed
        self.distributed = distributed
        self.sampler = Sampler(self.settings, distributed)
        self.renderer = self.sampler.renderer
        has_reward = settings.reward is not None
        self.runner = EpisodeRunner(self.settings, self.renderer, has_reward) if settings.has_episodes else None
        self._draws = 0

    @contextmanager
    def opened(self) -> Iterator[None]:
        with (
            closing(self.sampler.open()) as generator,
            self.runner.opened(generator, self.sampler.sampling) if self.runner else nullcontext(),
        ):
            yield

    def sample(self, rows: Sequence[Row], drop_counts: DropCounts) -> list[list[Rollout]]:
        if self.runner:
            return self._play(rows, drop_counts)
        size = self.settings.group_size
        prompts = list(self.sampler.prompts(rows, drop_counts))
        requests = {n: Request(ids, size, self._next_seed()) for n, (_, ids) in enumerate(prompts)}
        groups = self.sampler.sample(requests, self.sampler.sampling.max_new_tokens).values()
        return [
            [Rollout(row, self._sample_of(row, prompt, one.ids, one.finished), prompt, one.ids) for one in group]
            for (row, prompt), group in zip(prompts, groups, strict=True)
        ]

    def count_tokens(self, text: str) -> int:
        return len(self._ids(text))

    def departure_logprobs(self, changes: Sequence[tuple[Rollout, str]]) -> list[float]:
        generator = self.sampler.generator
        assert isinstance(generator, LocalGenerator)

        @torch.no_grad()
        def read(examples: list[Example]) -> list[float]:
            logprobs = generator.policy(examples, self.settings.temperature)
            return [float(tokens.sum()) for tokens in by_response(logprobs.cpu(), examples)]

        examples = [self._departure(rollout, changed) for rollout, changed in changes]
        return self.distributed.map(lambda shard: generator.policy.infer(read, shard), examples)

    def continued(self, cuts: Sequence[Cut]) -> list[Sample]:
        starts = []
        requests = {}
        for n, cut in enumerate(cuts):
            prompt = list(cut.rollout.prompt_ids)
            start = self._before(cut.rollout, cut.characters) + self._ids(cut.forced, split_special_tokens=False)
            start = start[: self.sampler.max_length - len(prompt) - 1]
            limit = min(self.count_tokens(cut.ending) + SPARE_TOKENS, self.sampler.max_length - len(prompt + start))
            starts.append(start)
            requests[n] = Request(prompt + start, 1, self._next_seed(), max_new_tokens=limit)
        groups = self.sampler.sample(requests, max(request.max_new_tokens or 1 for request in requests.values()))
        # The limit is ours, so a reward must not charge the answer for reaching it.
        return [
            self._sample_of(cut.rollout.row, list(cut.rollout.prompt_ids), start + completion.ids, finished=True)
            for cut, start, [completion] in zip(cuts, starts, groups.values(), strict=True)
        ]

    def _next_seed(self) -> tuple[int, int]:
        self._draws += 1
        return self.seed, self._draws

    def _sample_of(self, row: Row, prompt: list[int], ids: list[int], finished: bool) -> Sample:
        text = self.sampler.sampling.stop.trimmed(self.sampler.text(row, prompt, ids))
        return self.sampler.sample_of(row, prompt, text, len(ids), finished)

    def _play(self, rows: Sequence[Row], drop_counts: DropCounts) -> list[list[Rollout]]:
        assert self.runner
        size = self.settings.group_size
        seeds = [self._next_seed() for _ in rows]
        seats = [Seat(row, seeds[n], member, n + member) for n, row in enumerate(rows) for member in range(size)]
        groups: list[list[Rollout]] = [[] for _ in rows]
        for n, (seat, response) in enumerate(zip(seats, episodes.play(self.runner, seats), strict=True)):
            episode = response["episode"]
            if response["failure"] or episode.get("outcome", 0) is None:
                drop_counts.add("episodes that failed", f"{seat.row.where}: {episode['reason']}")
            else:
                sample = episodes.episode_sample(seat.row, response)
                outcome = None if episode.get("is_interrupted") else episode.get("outcome")
                groups[n // size].append(Rollout(seat.row, sample, outcome=outcome))
        return groups

    def _ids(self, text: str, split_special_tokens: bool = True) -> list[int]:
        options: dict[str, Any] = {"add_special_tokens": False, "verbose": False}
        return self.renderer.tokenizer(text, split_special_tokens=split_special_tokens, **options)["input_ids"]

    def _before(self, rollout: Rollout, characters: int) -> list[int]:
        """The response's tokens, without those of its sample's last `characters`."""
        prompt = list(rollout.prompt_ids)
        ids = list(rollout.ids)
        trimmed = len(self.sampler.text(rollout.row, prompt, ids)) - len(rollout.sample.response_text)
        kept = self.sampler.without_tail(rollout.row, prompt, ids, characters + trimmed)
        return kept[:-1] if kept and kept[-1] in self.renderer.stop_ids else kept

    def _departure(self, rollout: Rollout, changed: str) -> Example:
        sample = rollout.sample
        if isinstance(sample.response, str):
            answer_onward = len(sample.response) - sample.response.rfind(sample.answer)
            context = [*rollout.prompt_ids, *self._before(rollout, answer_onward)]
        else:
            history = as_messages(sample.prompt, "user") + sample.response[: last_turn_of(sample)]
            context = self.renderer.prompt_ids(history, sample.meta)
        own, other = ([*self._ids(text), self.renderer.stop_ids[0]] for text in (sample.answer, changed))
        shared = min(len(os.path.commonprefix([own, other])), len(other) - 1)
        prompt = (context + other[:shared])[DEPARTURE_TOKENS - self.sampler.max_length :]
        return Example(prompt, [other[shared:][:DEPARTURE_TOKENS]])
