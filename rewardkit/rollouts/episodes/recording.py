"""An episode's tokens and transcript, turn by turn. Sampled ids are kept as they are, and never made from text."""

import os.path
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch

from rewardkit.core.messages import call_arguments
from rewardkit.core.storage.files import digest
from rewardkit.core.types import Message
from rewardkit.engine.tokens.packing import Ids
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.engine.tokens.vocabulary_mask import VocabularyMask
from rewardkit.generation.generator import Completion
from rewardkit.rollouts.trajectory import Ending, Episode, Trajectory, Turn

Meta = dict[str, Any]


@dataclass
class _RecordedTurn:
    #: The policy wrote `sequences[sequence][start:end]`.
    sequence: int
    start: int
    end: int
    policy_version: int
    observation: int
    #: The key of each message of its conversation. The last is its own.
    keys: list[int]
    #: What the template was told besides the messages.
    meta: Meta
    reward: float = 0.0


class Recording:
    def __init__(self, renderer: PolicyRenderer) -> None:
        self.renderer = renderer
        self.sequences: list[Ids] = []
        self.turns: list[_RecordedTurn] = []
        self.logprobs: list[float] = []
        self.vocabulary_masks: list[VocabularyMask] = []
        #: The messages before the first turn, and all that followed them.
        self.opening: list[Message] = []
        self.transcript: list[Message] = []

    def context_for(self, messages: list[Message], meta: Meta) -> Ids:
        """An earlier turn's own tokens and what follows them, if `messages` continue it. If not, a new rendering."""
        keys = list(map(_key, messages))
        earlier = (turn for turn in reversed(self.turns) if turn.meta == meta and _continues(keys, turn.keys))
        if turn := max(earlier, key=lambda turn: len(turn.keys), default=None):
            *history, message = messages[: len(turn.keys)]
            following = self.renderer.ids_after_turn(history, message, messages[len(turn.keys) :], meta)
            if following is not None:
                ids = self.sequences[turn.sequence][: turn.end]
                # The template's own stop token takes the place of the sampled one. Mostly they are the same.
                return (ids[:-1] if ids[-1] in self.renderer.stop_ids else ids) + following
        return self.renderer.prompt_ids(messages, meta)

    def add(
        self,
        context: Ids,
        completion: Completion,
        messages: list[Message],
        message: Message,
        meta: Meta,
        observation: Any = None,
    ) -> None:
        """The turn joins the last sequence if its context begins with that, and otherwise starts a new one."""
        if self.sequences and _continues(context, self.sequences[-1]):
            self.sequences.pop()
        self.sequences.append(context + completion.ids)
        keys = list(map(_key, messages))
        new_messages = deepcopy(messages[self._known_messages(keys) :])
        (self.transcript if self.turns else self.opening).extend(new_messages)
        self.transcript.append(message)
        self.logprobs += completion.logprobs
        if completion.vocabulary_mask:
            self.vocabulary_masks.append(completion.vocabulary_mask)
        seen = list(map(_key, new_messages)) if messages else context
        self.turns.append(
            _RecordedTurn(
                sequence=len(self.sequences) - 1,
                start=len(context),
                end=len(self.sequences[-1]),
                policy_version=completion.policy_version or 0,
                observation=digest(seen if observation is None else observation),
                keys=[*keys, _key(message)] if messages else [-1],
                meta=meta,
            )
        )

    def trajectory(self, ending: Ending, episode: Episode) -> Trajectory:
        """Its prompt is what all the sequences begin with."""
        first_context = self.sequences[0][: self.turns[0].start] if self.turns else []
        contexts = (self.sequences[turn.sequence][: min(turn.start, len(first_context))] for turn in self.turns)
        prompt = first_context[: len(os.path.commonprefix([first_context, *contexts]))]
        token_ids: Ids = []
        starts = []
        for sequence in self.sequences:
            starts.append(len(token_ids))
            token_ids += sequence[len(prompt) :]
        turns = []
        for turn in self.turns:
            offset = starts[turn.sequence] - len(prompt)
            turns.append(
                Turn(turn.start + offset, turn.end + offset, turn.policy_version, turn.reward, turn.observation)
            )
        logprobs = torch.tensor(self.logprobs)
        return Trajectory(
            prompt_ids=prompt,
            token_ids=token_ids,
            turns=tuple(turns),
            ending=ending,
            response=self.transcript,
            sampler_logprobs=logprobs,
            old_logprobs=logprobs,
            ref_logprobs=logprobs,
            sequence_starts=tuple(starts),
            episode=episode,
            vocabulary_mask=VocabularyMask.concatenate(self.vocabulary_masks) if self.vocabulary_masks else None,
        )

    def _known_messages(self, keys: list[int]) -> int:
        """How many of a conversation's first messages the transcript has. An environment may have dropped some."""
        if not self.turns:
            return 0
        last = self.turns[-1].keys
        shared = len(os.path.commonprefix([keys, last]))
        if shared == len(last):
            return shared
        own = {turn.keys[-1] for turn in self.turns}
        return max([shared, *(index + 1 for index, key in enumerate(keys) if key in own)])


def _continues(whole: list[int], beginning: list[int]) -> bool:
    return whole[: len(beginning)] == beginning


def _key(message: Message) -> int:
    """The same for a message that has been through an OpenAI client, which turns arguments into text."""
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    calls = [(function.get("name"), dict(call_arguments(function))) for function in functions]
    return digest([message["role"], message["content"], message.get("reasoning_content") or "", calls])
