"""Putting questions to a generator: many at once, each only once, and within a budget."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import BudgetError, GenerationError
from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.storage.files import digest
from rewardkit.core.types import as_messages
from rewardkit.engine.distributed.launch import process_count
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.judges.calls.cache import Cache, Entry, key_of, until_finished
from rewardkit.judges.calls.questions import Answer, Question

#: `follow_ups` counts the answers that needed one, whether it was then a call or came from the cache.
COUNTS = ("calls", "cached", "unreadable", "follow_ups", "prompt_tokens", "completion_tokens")
#: The cheapest request that makes a server name its model.
_PROBE = Request([], 1, (0,), as_messages("Say OK.", "user"))


class JudgeClient:
    def __init__(
        self,
        generator: Generator | None,
        identity: Mapping[str, Any],
        at_once: int,
        is_batched: bool,
        sampling: Sampling,
        seed: int,
        cache: Cache | None,
        budget: Mapping[str, int],
    ) -> None:
        """`identity` says which model answers, and `budget` limits "calls" or "tokens" over all processes.

        `at_once` requests are under way together: apart on a server, or as one batch. A reward that is built only to
        count its calls has no `generator`.
        """
        self.generator = generator
        self.identity = identity
        self.sampling = sampling
        self.seed = seed
        self.at_once = at_once
        self.is_batched = is_batched
        self.cache = cache
        self.budget = budget
        self.usage = Counter(dict.fromkeys(COUNTS, 0))
        self._lock = threading.Lock()
        self._one_caller = threading.Lock()
        self._not_kept = 0  # calls whose answers the cache does not hold
        self.reported_model: str | None = None  # the latest that the server has named
        self._assumed_model: str | None = None  # the cache's newest, for as long as the server names none
        self._has_checked = False
        self._replaced_models: set[str] = set()
        if generator and not is_batched:
            generator.before_extra_call = self._spend_a_call
            generator.is_budgeted = bool(budget)

    def ask(self, questions: Sequence[Question]) -> list[Answer]:
        """An answer with no readable verdict gets its question's follow-up, once."""
        with self._one_caller:
            answers = self._answers(questions)
            follow_ups = {
                n: question.asked_again(answer.text or "")
                for n, (question, answer) in enumerate(zip(questions, answers, strict=True))
                if answer.is_unreadable and question.follow_up
            }
            if follow_ups:
                self.count(follow_ups=len(set(map(self._key, follow_ups.values()))))
                for n, second in zip(follow_ups, self._answers(list(follow_ups.values())), strict=True):
                    answers[n] = answers[n].followed_by(second)
        return answers

    def count(self, **amounts: int) -> None:
        with self._lock:
            self.usage.update(amounts)

    def _key(self, question: Question) -> str:
        asked = [self.identity, vars(self.sampling), self.seed, question.sample, question.messages, question.schema]
        kwargs = self._template_kwargs(question)
        return key_of([*asked, kwargs] if kwargs else asked)

    def _template_kwargs(self, question: Question) -> Mapping[str, Any] | None:
        """A server gets only those of its spec: a row's are written for the policy, and most services refuse them."""
        return question.template_kwargs if self.is_batched else None

    def _cache(self) -> Cache | None:
        return self.cache or until_finished()

    def _answers(self, questions: Sequence[Question]) -> list[Answer]:
        keys = list(map(self._key, questions))
        distinct = dict(zip(keys, questions, strict=True))
        cache = self._cache()
        stored = cache.get(distinct) if cache else []
        # New questions go first, as their answers name the server's model at no further cost.
        stored_keys = {key for key, _ in stored}
        answers = self._buy({key: question for key, question in distinct.items() if key not in stored_keys}, cache)
        if cache:
            for key, entry in self._of_the_present_model(stored, cache).items():
                if answer := distinct[key].answer_from(entry):
                    answers[key] = answer
                    self.count(cached=1)
        answers |= self._buy({key: question for key, question in distinct.items() if key not in answers}, cache)
        return [answers[key] for key in keys]

    def _of_the_present_model(self, stored: Sequence[tuple[str, Entry]], cache: Cache) -> dict[str, Entry]:
        """For each key, the newest entry of the server's model, or else the newest of all if that names no model."""
        recorded = [entry["model"] for _, entry in stored if entry.get("model")]
        if recorded and not self._assumed_model:
            self._assumed_model = recorded[-1]
        if recorded and not self._has_checked:
            self._check_model(recorded)
        model = self.reported_model or self._assumed_model
        newest = dict(stored)
        own = {key: entry for key, entry in stored if model and entry.get("model") == model}
        unnamed = {key: entry for key, entry in newest.items() if key not in own and not entry.get("model")}
        if self.reported_model:
            for key, entry in unnamed.items():
                cache.put(key, entry | {"model": model})  # so that the next replacement is noticed
        others = {newest[key]["model"] for key in newest.keys() - own.keys() - unnamed.keys()}
        for other in sorted(others - self._replaced_models):
            log.warning(f"the judge's model is {model}, so the cached answers of {other} are not used")
        self._replaced_models |= others
        return own | unnamed

    def _check_model(self, recorded: Sequence[str]) -> None:
        """Find out which model the server runs, before the cache answers for it."""
        assert self.generator
        try:
            listed = self.generator.served_models() or []
            # A list may hold aliases, and every snapshot that one has ever stood for. It settles the matter only
            # where answers carried the very name that is asked for, or that of the server's only model.
            name = listed[0] if len(listed) == 1 else self.identity.get("model")
            if name in listed and name == recorded[-1]:
                self.reported_model = name
            else:
                [(_, completion)] = self._complete([_PROBE])
                if completion.failure and not completion.model:
                    raise GenerationError(completion.failure)
        except GenerationError as error:
            log.warning(f"the judge's model could not be checked, so its cache is taken as it is: {error}")
        self._has_checked = True

    def _buy(self, questions: Mapping[str, Question], cache: Cache | None) -> dict[str, Answer]:
        """Each answer is kept as it arrives."""
        if not questions:
            return {}
        if self.cache:
            self.cache.open()
        keys = list(questions)
        if self.is_batched:
            keys.sort(key=lambda key: len(str(questions[key].messages)))  # like lengths need less padding
        answers = {}
        for n, completion in self._complete(self._request(questions[key]) for key in keys):
            answer = self._answer(keys[n], questions[keys[n]], completion, cache)
            self.count(unreadable=int(answer.reading is None))
            answers[keys[n]] = answer
        return answers

    def _request(self, question: Question) -> Request:
        # A seed is fixed by the question, and not by its place among others or by the server's address.
        seed = (self.seed, question.sample, digest(question.messages))
        kwargs = self._template_kwargs(question)
        return Request([], 1, seed, question.messages, schema=question.schema, template_kwargs=kwargs)

    def _complete(self, requests: Iterable[Request]) -> Iterator[tuple[int, Completion]]:
        """Every call goes through here. When the budget runs out, those that are under way are still yielded."""
        assert self.generator
        is_spent = False

        def within_budget() -> Iterator[Request]:
            nonlocal is_spent
            for request in requests:
                if is_spent := not self._took_a_call():
                    return
                yield request

        for n, [completion] in self.generator.stream(within_budget(), self.sampling, self.at_once):
            if completion.usage:
                self.count(prompt_tokens=completion.usage[0], completion_tokens=completion.usage[1])
            self.reported_model = completion.model or self.reported_model
            self._has_checked |= bool(completion.model or not completion.failure)
            yield n, completion
        if is_spent:
            raise self._budget_error()

    def _took_a_call(self) -> bool:
        """Counts one call, unless the budget is spent."""
        with self._lock:
            has_room = not self._spent_unit()
            self.usage["calls"] += has_room
        return has_room

    def _spend_a_call(self) -> None:
        if not self._took_a_call():
            raise self._budget_error()

    def _budget_error(self) -> BudgetError:
        unit = self._spent_unit() or ""
        return BudgetError(
            f"the judge has spent its budget of {self.budget[unit]:,} {unit}. Its cache holds what "
            "that paid for, so the same command goes on from there, with the budget anew. "
            f"{self._not_kept:,} calls failed or were truncated, and would be made again."
        )

    def _spent_unit(self) -> str | None:
        spent = {"calls": self.usage["calls"], "tokens": self.usage["prompt_tokens"] + self.usage["completion_tokens"]}
        return next((unit for unit, limit in self.budget.items() if spent[unit] >= limit // process_count()), None)

    def _answer(self, key: str, question: Question, completion: Completion, cache: Cache | None) -> Answer:
        """A failure, a truncation or an empty answer may not happen again, so none of them is kept."""
        if completion.failure:
            self._not_kept += 1
            return Answer(None, completion.text, completion.failure, completion.content_fault)
        if "tokens" in self.budget and not completion.usage:
            raise GenerationError("the server does not count tokens, so `budget_tokens` cannot hold. Limit the calls.")
        if not completion.finished:
            self._not_kept += 1
            limit = completion.limit or self.sampling.max_new_tokens
            reason = f"the judge's answer was truncated at {limit:,} tokens. Raise `max_new_tokens`"
            return Answer(None, completion.text, reason, response_fault=True)
        entry = question.entry_for(completion)
        answer = question.answer_from(entry)
        assert answer
        if not answer.reading and not split_reasoning(entry["text"]).answer.strip():
            self._not_kept += 1
        elif cache:
            cache.put(key, entry | {"model": completion.model} if completion.model else entry)
        return answer
