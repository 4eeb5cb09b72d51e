"""Sampling and scoring for `generate`. No response is paid for twice, and the reward is tried on a few first."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING

from rewardkit.commands.generate import episodes
from rewardkit.commands.generate.search import Response, Searcher
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.saved_work import Fields, SavedWork, may_be_an_outage
from rewardkit.core.console import log, progress
from rewardkit.core.errors import GenerationError, ScoringError
from rewardkit.core.reasoning import ParsedResponse
from rewardkit.core.reward import Reward, score_groups
from rewardkit.core.types import Content, Sample, on_one_prompt
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.rows import Row

if TYPE_CHECKING:
    from rewardkit.commands.generate.sampling import Sampler
    from rewardkit.rollouts.episodes.runner import EpisodeRunner

Prompts = DiskDataset[tuple[Row, Request]]
#: Responses in each of the two trials of a reward: on the first prompts and, if it scores none, on others.
TRIAL_RESPONSES = 16
_SCORE_FIELDS = ("score", "reason", "read_in_part", "last_step", "rescore")  # old journals have last_step
#: These follow from a response's text, so they are not saved.
_DERIVED_FIELDS = ("parsed", "written")
#: Warn if this fraction of the first batch is truncated inside its reasoning.
UNANSWERED_FRACTION = 0.95


def content_of(response: Response) -> Content:
    """A response as an output file holds it: text, or messages if it has reasoning, tool calls or several turns."""
    if "episode" in response:
        return response["episode"]["messages"]
    extras = {"reasoning_content": response.get("reasoning"), "tool_calls": response.get("tool_calls")}
    extras = {name: value for name, value in extras.items() if value}
    if extras:
        return [{"role": "assistant", "content": response["text"], **extras}]
    return response["written" if "written" in response else "text"]


def sample_of(row: Row, response: Response) -> Sample:
    """A response as a reward gets it: the text as it was sampled or served, and its parsed parts."""
    if "episode" in response:
        return episodes.episode_sample(row, response)
    content = content_of(response) if response.get("tool_calls") else response["text"]
    parsed = response.get("parsed")
    if response.get("reasoning") and not response.get("tool_calls"):  # a server has already parsed it
        parsed = ParsedResponse(response["reasoning"], response["text"], bool(response["text"]) or response["finished"])
    return replace(row.sample(content), finished=response["finished"], tokens=response.get("tokens"), parsed=parsed)


class Job:
    """Samples and scores `group_size` responses to each prompt, and saves them in `saved`.

    A row is saved as {"0": response, "1": response, "scores": {"0": score, "1": score}, "reward": reward id}.
    A search adds "search": its tree, its identity, and its count of responses, which may be below `group_size`.
    """

    def __init__(
        self,
        settings: GenerateSettings,
        prompts: Prompts,
        saved: SavedWork,
        reward: Reward | None,
        sampler: "Sampler | None",
        runner: "EpisodeRunner | None" = None,
        searcher: Searcher | None = None,
    ) -> None:
        self.searcher = searcher
        self.runner = runner
        self.settings = settings
        self.prompts = prompts
        self.saved = saved
        self.distributed = saved.distributed
        self.reward = reward
        self.sampler = sampler
        assert settings.max_new_tokens
        self.sampling = sampler.sampling if sampler else Sampling.of(settings, tokenizer=None)
        self._has_checked_room = False

    def run(self, generator: Generator) -> None:
        pending, has_result = self.distributed.broadcast(self._pending())
        if not has_result:
            pending = list(range(len(self.prompts)))  # so that the trial reports the failure
        done = len(self.prompts) - len(pending)
        if done:
            log.info(f"resuming after {done:,} rows")
        trials = [] if has_result else self._trials(pending)
        with progress("generating", len(self.prompts), done) as advance:
            failure = None
            for rows in trials:
                groups = self._complete(rows, generator)
                pending = sorted(set(pending) - set(rows))
                advance(done := done + len(rows), "")
                if not (failure := self._failure_of(groups)):
                    break
            if failure:
                raise failure
            for rows in chunks(pending, self.settings.batch_size * self.distributed.size):
                self._complete(rows, generator)
                advance(done := done + len(rows), "")

    def has_no_response(self) -> bool:
        return all(response["failure"] for _, group in self.groups() for response in group)

    def groups(self) -> Iterator[tuple[Row, list[Response]]]:
        """Each row with its responses. Call it on the main process, after `run`."""
        for number, (row, _) in enumerate(self.prompts):
            yield row, [episodes.with_outcome(response, bool(self.reward)) for response in self._parsed_group(number)]

    def _pending(self) -> tuple[list[int], bool]:
        """The rows with work left to do, and whether any row has a usable response yet."""
        pending = []
        has_result = False
        for row in range(len(self.prompts)):
            fields = self.saved.get(row)
            group = self._group(fields)
            has_result = has_result or any(map(self._is_result, group))
            if self._missing(fields) or not all(self._is_result(response) or response["failure"] for response in group):
                pending.append(row)
        return pending, has_result

    def _trials(self, pending: list[int]) -> list[list[int]]:
        """Up to two small batches on which to try the reward: the first rows, and rows spread over the rest."""
        size = math.ceil(TRIAL_RESPONSES / self.settings.group_size)
        size = math.ceil(max(size, 2) / self.distributed.size) * self.distributed.size
        first = pending[: min(size, self.settings.batch_size * self.distributed.size)]
        rest = pending[len(first) :]
        # Data may be sorted so that its first rows are all alike. Rows that were tried before tell nothing new.
        untried = self.distributed.broadcast([row for row in rest if not self.saved.get(row)]) or rest
        stride = max(1, math.ceil(len(untried) / size))
        return [rows for rows in (first, sorted(untried[::-stride])) if rows]

    def _failure_of(self, groups: list[list[Response]]) -> Exception | None:
        """The error to stop with, if a trial gave no usable response."""
        responses = [response for group in groups for response in group]
        if any(map(self._is_result, responses)):
            return None
        if not (sampled := [response for response in responses if not response["failure"]]):
            return GenerationError(f"every response of the first batch failed: {responses[0]['failure']}")
        reason = sampled[0].get("reason") or "nothing to compare it with"
        return ScoringError(
            f"the reward failed on every response that it was tried on: {reason}. Mend or change it, and give the "
            "command again, without --overwrite: the responses so far are kept."
        )

    def _is_result(self, response: Response) -> bool:
        return not response["failure"] and (self.reward is None or response.get("score") is not None)

    def _group(self, fields: Fields) -> list[Response]:
        """The saved responses, with any scores that the current reward gave."""
        scores = fields.get("scores", {}) if self.saved.has_current_reward(fields) else {}
        count = fields.get("search", {}).get("responses", self.settings.group_size)
        numbers = [number for number in map(str, range(count)) if number in fields]
        return [fields[number] | scores.get(number, {}) for number in numbers]

    def _parsed_group(self, number: int) -> list[Response]:
        group = self._group(self.saved.get(number))
        if self.sampler is None or self.runner:
            return group
        row, request = self.prompts[number]
        return [response | self.sampler.parts(row, request.prompt, response["text"]) for response in group]

    def _check_room_to_answer(self, groups: list[list[Response]]) -> None:
        """Warn if `max_new_tokens` leaves no room to answer. This checks the first batch, while stopping is cheap."""
        responses = [response for group in groups for response in group if not response["failure"]]
        if self._has_checked_room or not responses:
            return
        self._has_checked_room = True
        unanswered = fmean(
            not response["finished"] and bool(response.get("parsed")) and not response["parsed"].is_closed
            for response in responses
        )
        if unanswered >= UNANSWERED_FRACTION:
            log.warning(
                f"{unanswered:.0%} of the first {len(responses):,} responses were truncated before their reasoning "
                f"ended, so they have no answer. Raise --max-new-tokens (it is {self.sampling.max_new_tokens:,}), or "
                "turn reasoning off with --chat-template-kwargs"
            )

    def _missing(self, fields: Fields) -> list[int]:
        """The numbers of the row's responses that must still be sampled."""
        numbers = range(self.settings.group_size)
        if self.searcher:
            search = fields.get("search", {})
            is_current = self.saved.has_current_reward(fields) and search.get("identity") == self.searcher.identity
            # A version 1 journal holds a search without its tree.
            lacks_tree = self.searcher.export is not None and not search
            return [] if is_current and not lacks_tree and not fields["0"].get("retry") else list(numbers)
        return [number for number in numbers if fields.get(str(number), {"retry": True}).get("retry")]

    def _complete(self, rows: list[int], generator: Generator) -> list[list[Response]]:
        """Sample and score what these rows lack, and return their responses."""
        missing = self.distributed.broadcast({row: self._missing(self.saved.get(row)) for row in rows})
        missing = {row: numbers for row, numbers in missing.items() if numbers}
        if self.searcher and missing:
            self._search(list(missing))
        elif self.runner:
            self._play(missing)
        elif not self.settings.base_url:
            self._sample_locally(list(missing), generator)
        elif self.distributed.is_main:
            self._sample_on_server(missing, generator)
        groups = self.distributed.broadcast(list(map(self._parsed_group, rows)))
        self._check_room_to_answer(groups)
        if self.reward:
            groups = self._score([(self.prompts[row][0], group) for row, group in zip(rows, groups, strict=True)])
            scores = ({"scores": fields_of(group)["scores"], "reward": self.saved.reward_id} for group in groups)
            self.saved.put(dict(zip(rows, scores, strict=True)))
        return groups

    def _sample_on_server(self, missing: dict[int, list[int]], generator: Generator) -> None:
        """Request each response by itself, and save it as it arrives."""
        slots = [(row, number) for row, numbers in missing.items() for number in numbers]
        requests = (replace(self.prompts[row][1], count=1, first=number) for row, number in slots)
        for index, [completion] in generator.stream(
            requests, self.sampling, self.settings.concurrency * generator.servers
        ):
            row, number = slots[index]
            self.saved.put({row: {str(number): self._response(row, completion)}})

    def _play(self, missing: dict[int, list[int]]) -> None:
        from rewardkit.rollouts.episodes.session import Seat

        assert self.runner
        slots = [(row, number) for row, numbers in missing.items() for number in numbers]
        seats = [Seat(self.prompts[row][0], self.prompts[row][1].seed, number, row + number) for row, number in slots]
        played: dict[int, Fields] = defaultdict(dict)
        for (row, number), response in zip(slots, episodes.play(self.runner, seats), strict=True):
            played[row][str(number)] = response
        self.saved.put(played)

    def _sample_locally(self, rows: list[int], generator: Generator) -> None:
        def sample(shard: Sequence[int]) -> list[list[Response]]:
            groups = generator.generate([self.prompts[row][1] for row in shard], self.sampling)
            return [list(map(partial(self._response, row), group)) for row, group in zip(shard, groups, strict=True)]

        groups = self.distributed.map(sample, rows, generator.ranks_per_engine) if rows else []
        self.saved.put({row: fields_of(group) for row, group in zip(rows, groups, strict=True)})

    def _search(self, rows: list[int]) -> None:
        assert self.searcher
        updates = {}
        for row, (group, tree) in zip(rows, self.searcher([self.prompts[row] for row in rows]), strict=True):
            search = {"tree": tree.plain(), "identity": self.searcher.identity, "responses": len(group)}
            updates[row] = fields_of(group) | {"reward": self.saved.reward_id, "search": search}
        self.saved.put(updates)

    def _response(self, number: int, completion: Completion) -> Response:
        row, request = self.prompts[number]
        text = self.sampler.text(row, request.prompt, completion.ids) if self.sampler else completion.text
        prefix = row.response_prefix or ""  # in which a stop string ends nothing
        text = text and prefix + self.sampling.stop.trimmed(text.removeprefix(prefix))
        extras = {
            "tokens": len(completion.ids) or completion.tokens,
            "reasoning": completion.reasoning,
            "tool_calls": completion.tool_calls,
            # A model's refusal was paid for, and stands. A server's refusal costs nothing to ask again.
            "retry": bool(completion.failure) and not (completion.content_fault and completion.usage),
            "outage": bool(completion.failure) and not completion.content_fault,
        }
        response = {"text": text, "finished": completion.finished, "failure": completion.failure}
        return response | {name: value for name, value in extras.items() if value}

    def _score(self, rows: Sequence[tuple[Row, list[Response]]]) -> list[list[Response]]:
        assert self.reward
        return self.distributed.map(partial(_scored, self.reward), rows)


def fields_of(group: list[Response]) -> Fields:
    """A group of responses, as it is saved."""
    other_fields = _SCORE_FIELDS + _DERIVED_FIELDS
    fields: Fields = {"scores": {}}
    for number, response in enumerate(group):
        fields[str(number)] = {name: value for name, value in response.items() if name not in other_fields}
        fields["scores"][str(number)] = {name: value for name, value in response.items() if name in _SCORE_FIELDS}
    return fields


def _scored(reward: Reward, rows: Sequence[tuple[Row, list[Response]]]) -> list[list[Response]]:
    """Score the responses that have no score. A reward that reads groups gets the whole group again."""
    reads_groups = reward.relative or type(reward).score_groups is not Reward.score_groups
    to_score = []
    for row, group in rows:
        usable = [response for response in group if not response["failure"]]
        unscored = [response for response in usable if response.get("score") is None]
        for response in group:
            response.setdefault("score", None)
        if unscored and len(usable) >= (2 if reward.relative else 1):
            to_score.append((row, usable if reads_groups else unscored))
    samples = [[sample_of(row, response) for response in group] for row, group in to_score]
    samples = [list(on_one_prompt(group)) for group in samples] if reward.relative else samples
    for (_, group), scores in zip(to_score, score_groups(reward, samples), strict=True):
        for response, score in zip(group, scores, strict=True):
            response |= {"score": score.value, "reason": score.reason, "read_in_part": bool(score.truncated)}
            response["rescore"] = may_be_an_outage(score)
    return [group for _, group in rows]
