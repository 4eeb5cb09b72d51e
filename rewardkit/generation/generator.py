"""The interface of anything that samples responses."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from rewardkit.core.storage.files import digest
from rewardkit.core.types import Content
from rewardkit.generation.stop_strings import StopStrings

if TYPE_CHECKING:
    from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters. A checkpoint's generation config sets none of them."""

    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy decoding
    alternatives: int = 0  # how many top log-probs to report at each position
    top_k: int = 0  # 0 is no limit
    top_p: float = 1.0
    stop: StopStrings = field(default_factory=StopStrings)
    #: Whether the local generator records which tokens `top_k` and `top_p` kept.
    wants_masks: bool = False
    #: Whether vLLM does too. It lists the `top_k` likeliest tokens at each position, which is costly.
    needs_masks: bool = False

    @classmethod
    def of(cls, settings: Any, tokenizer: Any, wants_masks: bool = False) -> Self:
        """From a command's `DecodingSettings`."""
        # An agent may bring strings of its own. A copy, as a fast tokenizer fails when two threads use it.
        own_tokenizer = deepcopy(tokenizer) if settings.stops_at_text or settings.has_episodes else None
        return cls(
            settings.max_new_tokens,
            settings.temperature,
            top_k=settings.top_k or 0,
            top_p=settings.top_p,
            stop=StopStrings(tuple(settings.stop), settings.include_stop, own_tokenizer),
            wants_masks=wants_masks,
            needs_masks=settings.needs_sampler_masks,
        )

    @property
    def masks_vocabulary(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1)


@dataclass(frozen=True)
class Request:
    """`count` responses to one prompt. They depend on `seed`, not on the batch or process that makes them."""

    prompt: list[int]
    count: int
    seed: tuple[int, ...]
    content: Content = ""  # the prompt before rendering, for an endpoint that applies its own template
    tools: Any = None
    schema: Any = None  # a JSON schema, for an endpoint to enforce
    first: int = 0  # the index of the first response, where a group is split over several requests
    template_kwargs: Mapping[str, Any] | None = None  # the row's, for whatever renders `content`
    max_new_tokens: int | None = None  # a lower limit than `Sampling`'s, for one turn of an episode
    route: int | None = None  # requests with one route go to one server, which has cached what they share
    temperature: float | None = None  # in place of `Sampling`'s, for a held-out episode
    stop: tuple[str, ...] = ()  # besides `Sampling`'s, for one turn of an episode
    continuations: tuple[str, ...] = ()  # words that `FromText` forces in turn, where reasoning would end

    def limited(self, sampling: Sampling) -> Sampling:
        """`sampling`, with what this request changes."""
        return replace(
            sampling,
            max_new_tokens=self.max_new_tokens or sampling.max_new_tokens,
            temperature=sampling.temperature if self.temperature is None else self.temperature,
            stop=sampling.stop.adding(self.stop),
        )

    def seeds(self) -> list[int]:
        """A seed for each response, of 31 bits so that any server accepts it."""
        return [digest([*map(int, self.seed), n]) >> 33 for n in range(self.first, self.first + self.count)]


@dataclass(frozen=True)
class Completion:
    """One sampled response, or the `failure` in its place."""

    ids: list[int] = field(default_factory=list)  # as sampled, with the stop token if there was one
    logprobs: list[float] = field(default_factory=list)
    finished: bool = False
    text: str | None = None  # from an endpoint, which gives no ids
    failure: str | None = None
    pieces: list[str] = field(default_factory=list)  # the text of each token, if alternatives were asked for
    alternatives: list[list[tuple[Any, float]]] = field(default_factory=list)  # top (id or text, log-prob)
    usage: tuple[int, int] | None = None  # (prompt tokens, completion tokens), beside a `text`
    content_fault: bool = False  # the request caused the `failure`: a refusal, a filter, or too long a prompt
    model: str | None = None  # the model that a server says has answered
    reasoning: str | None = None  # where a server gives it apart from the `text`
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    limit: int | None = None  # the token limit that a server was sent, which grows for a model that reasons
    tokens: int | None = None  # the response's length, as a server counts it
    policy_version: int | None = None  # from a server, whose weights may change while a request waits
    vocabulary_mask: "VocabularyMask | None" = None  # what each token was drawn from, if `Sampling` wants it


class Generator(ABC):
    """Samples responses: from a model in this process, from vLLM, or from a hosted model."""

    #: Whether responses come from an inference engine, whose log-probs only approximate the trainer's.
    is_engine = True
    #: How many ranks share one engine, and so must give it the same requests.
    ranks_per_engine = 1
    #: How many servers sample. With any, `submit` works, and sampling can go on while the trainer trains.
    servers = 0
    #: The training steps that the policy has taken. A trainer sets it before `awake`.
    policy_version = 0
    #: Called before each paid request that the generator adds to those it was given. It raises to forbid one.
    before_extra_call: Callable[[], None] | None = None
    #: Whether the caller can pay for only so many requests.
    is_budgeted = False

    @abstractmethod
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        """Each request's responses, in order."""

    def stream(
        self, requests: Iterable[Request], sampling: Sampling, concurrency: int
    ) -> Iterator[tuple[int, list[Completion]]]:
        """Each request's index and completions, as soon as they are ready, in any order.

        At most `concurrency` requests are in flight, and the next is read from `requests` only when there is room.
        After an error no more are read, and those that finish are still yielded before it is raised.
        """
        numbered = enumerate(requests)
        while batch := dict(islice(numbered, concurrency)):
            yield from zip(batch, self.generate(list(batch.values()), sampling), strict=True)

    def submit(self, request: Request, sampling: Sampling) -> Future[list[Completion]]:
        """Send a request to a server, without waiting for its responses. Any thread may call it."""
        raise NotImplementedError

    def served_models(self) -> list[str] | None:
        """The model ids that the server lists, asked for once. None if it lists none, or if there is no server."""
        return None

    @contextmanager
    def awake(self) -> Iterator[None]:
        """Every process enters this around `generate`. Inside, the weights are the policy's newest."""
        yield

    def close(self) -> None:  # noqa: B027 - most hold nothing
        """Release any connection or device memory."""
