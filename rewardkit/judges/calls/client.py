"""Sending questions to a generator: concurrently, through the cache, and within a budget."""

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rewardkit.core.console import log
from rewardkit.core.errors import BudgetError, GenerationError
from rewardkit.core.reasoning import split_reasoning
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Message, as_messages
from rewardkit.engine.distributed.launch import process_count
from rewardkit.generation.generator import Completion, Generator, Request, Sampling
from rewardkit.judges.calls.cache import Cache, Entry, key_of, until_finished
from rewardkit.judges.calls.questions import Answer, Question

#: `follow_ups` counts the answers that needed one, whether it was then a call or came from the cache.
USAGE_KEYS = ("calls", "cached", "unreadable", "follow_ups", "prompt_tokens", "completion_tokens")
#: The cheapest request that makes a server name its model.
_PROBE = Request([], 1, (0,), as_messages("Say OK.", "user"))


class JudgeClient:
    def __init__(
        self,
        generator: Generator | None,
        identity: Mapping[str, Any],
        concurrency: int,
        is_batched: bool,
        sampling: Sampling,
        seed: int,
        cache: Cache | None,
        budget: Mapping[str, int],
        system: str | None = None,
    ) -> None:
        """`identity` names the model in cache keys, and `budget` limits "calls" or "tokens" over all processes.

        `concurrency` requests run together: separately on a server, or as one batch if `is_batched`. A reward that is
        built only to count its calls has no `generator`. A `system` prompt opens every conversation.
        """
        self.generator = generator
        self.identity = identity
        self.sampling = sampling
        self.seed = seed
        self.concurrency = concurrency
        self.is_batched = is_batched
        self.cache = cache
        self.budget = budget
        self.system = system
        self.usage = Counter(dict.fromkeys(USAGE_KEYS, 0))
        self._lock = threading.Lock()
        self._ask_lock = threading.Lock()
        self._uncached_calls = 0  # calls whose answers the cache does not hold
        self.reported_model: str | None = None  # the latest that the server has named
        self._assumed_model: str | None = None  # the newest in the cache, used while the server names none
        self._is_model_checked = False
        self._replaced_models: set[str] = set()
        if generator and not is_batched:
            generator.before_extra_call = self._spend_call
            generator.is_budgeted = bool(budget)

    def ask(self, questions: Sequence[Question]) -> list[Answer]:
        """One answer for each question. An answer with no readable verdict gets its question's follow-up, once."""
        with self._ask_lock:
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

    def close(self) -> None:
        """Let go of the model. Nothing can be asked after this."""
        if self.generator:
            self.generator.close()
        self.generator = None

    def count(self, **amounts: int) -> None:
        with self._lock:
            self.usage.update(amounts)

    def _key(self, question: Question) -> str:
        messages = self._messages(question)
        # Only what a judge can set, so that a further sampling parameter leaves paid answers valid.
        sampling = {name: getattr(self.sampling, name) for name in ("max_new_tokens", "temperature", "alternatives")}
        fields = [self.identity, sampling, self.seed, question.sample, messages, question.schema]
        return key_of([*fields, *filter(None, [self._template_kwargs(question), question.continuations])])

    def _messages(self, question: Question) -> list[Message]:
        return [*as_messages(self.system or [], "system"), *question.messages]

    def _template_kwargs(self, question: Question) -> Mapping[str, Any] | None:
        """The row's kwargs, for a local model only: they are written for the policy, and most servers refuse them."""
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
        answers = self._generate({key: question for key, question in distinct.items() if key not in stored_keys}, cache)
        if cache:
            for key, entry in self._entries_of_current_model(stored, cache).items():
                if answer := distinct[key].answer_from(entry):
                    answers[key] = answer
                    self.count(cached=1)
        answers |= self._generate({key: question for key, question in distinct.items() if key not in answers}, cache)
        return [answers[key] for key in keys]

    def _entries_of_current_model(self, stored: Sequence[tuple[str, Entry]], cache: Cache) -> dict[str, Entry]:
        """For each key, the newest entry of the server's model, or else the newest of all if that names no model."""
        recorded = [entry["model"] for _, entry in stored if entry.get("model")]
        if recorded and not self._assumed_model:
            self._assumed_model = recorded[-1]
        if recorded and not self._is_model_checked:
            self._check_model(recorded)
        model = self.reported_model or self._assumed_model
        newest = dict(stored)
        current = {key: entry for key, entry in stored if model and entry.get("model") == model}
        unnamed = {key: entry for key, entry in newest.items() if key not in current and not entry.get("model")}
        if self.reported_model:
            for key, entry in unnamed.items():
                cache.put(key, entry | {"model": model})  # so that the next replacement is noticed
        others = {newest[key]["model"] for key in newest.keys() - current.keys() - unnamed.keys()}
        for other in sorted(others - self._replaced_models):
            log.warning(f"the judge's model is {model}, so the cached answers of {other} are not used")
        self._replaced_models |= others
        return current | unnamed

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
        self._is_model_checked = True

    def _generate(self, questions: Mapping[str, Question], cache: Cache | None) -> dict[str, Answer]:
        """Call the model, and cache each answer as it arrives."""
        if not questions:
            return {}
        if self.cache:
            self.cache.open()
        keys = list(questions)
        if self.is_batched:
            keys.sort(key=lambda key: len(str(questions[key].messages)))  # similar lengths need less padding
        answers = {}
        for n, completion in self._complete(self._request(questions[key]) for key in keys):
            answer = self._answer(keys[n], questions[keys[n]], completion, cache)
            self.count(unreadable=int(answer.verdict is None))
            answers[keys[n]] = answer
        return answers

    def _request(self, question: Question) -> Request:
        # A seed is fixed by the question, and not by its place among others or by the server's address.
        seed = (self.seed, question.sample, digest(question.messages))
        kwargs = self._template_kwargs(question)
        request = Request([], 1, seed, self._messages(question), schema=question.schema, template_kwargs=kwargs)
        return replace(request, continuations=question.continuations)

    def _complete(self, requests: Iterable[Request]) -> Iterator[tuple[int, Completion]]:
        """Every call goes through here. When the budget runs out, the calls in flight are still yielded."""
        assert self.generator
        is_spent = False

        def within_budget() -> Iterator[Request]:
            nonlocal is_spent
            for request in requests:
                if is_spent := not self._try_to_spend_call():
                    return
                yield request

        for n, [completion] in self.generator.stream(within_budget(), self.sampling, self.concurrency):
            if completion.usage:
                self.count(prompt_tokens=completion.usage[0], completion_tokens=completion.usage[1])
            self.reported_model = completion.model or self.reported_model
            self._is_model_checked |= bool(completion.model or not completion.failure)
            yield n, completion
        if is_spent:
            raise self._budget_error()

    def _try_to_spend_call(self) -> bool:
        """Count one call, or return False if the budget is spent."""
        with self._lock:
            has_room = not self._exhausted_resource()
            self.usage["calls"] += has_room
        return has_room

    def _spend_call(self) -> None:
        if not self._try_to_spend_call():
            raise self._budget_error()

    def _budget_error(self) -> BudgetError:
        resource = self._exhausted_resource() or ""
        return BudgetError(
            f"the judge has spent its budget of {self.budget[resource]:,} {resource}. Its cache holds what "
            "that paid for, so the same command goes on from there, with the budget anew. "
            f"{self._uncached_calls:,} calls failed or were truncated, and would be made again."
        )

    def _exhausted_resource(self) -> str | None:
        spent = {"calls": self.usage["calls"], "tokens": self.usage["prompt_tokens"] + self.usage["completion_tokens"]}
        return next(
            (resource for resource, limit in self.budget.items() if spent[resource] >= limit // process_count()), None
        )

    def _answer(self, key: str, question: Question, completion: Completion, cache: Cache | None) -> Answer:
        """Parse and cache a completion. A failed, truncated or empty one may not recur, so it is not cached."""
        if completion.failure:
            self._uncached_calls += 1
            return Answer(None, completion.text, completion.failure, completion.content_fault)
        if "tokens" in self.budget and not completion.usage:
            raise GenerationError("the server does not count tokens, so `budget_tokens` cannot hold. Limit the calls.")
        if not completion.finished:
            self._uncached_calls += 1
            limit = completion.limit or self.sampling.max_new_tokens
            reason = f"the judge's answer was truncated at {limit:,} tokens. Raise `max_new_tokens`"
            return Answer(None, completion.text, reason, response_fault=True)
        entry = question.entry_for(completion)
        answer = question.answer_from(entry)
        assert answer
        if not answer.verdict and not split_reasoning(entry["text"]).answer.strip():
            self._uncached_calls += 1
        elif cache:
            cache.put(key, entry | {"model": completion.model} if completion.model else entry)
        return answer
