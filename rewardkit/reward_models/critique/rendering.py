"""What a critique model reads: a prompt, a response, a cue, a critique, and a stop token, where it scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content
from rewardkit.engine.models.loading.language_model import renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.packing import Example, Ids
from rewardkit.engine.tokens.rendering import DecoderRenderer, Meta, plain_ids
from rewardkit.generation.generator import Completion

# Saved models have learnt these words.
CHAT_CUE = "Critique your reply."
TEXT_CUE = "\n\nCritique:\n"


@dataclass(frozen=True)
class Critique:
    ids: Ids = field(default_factory=list)  # with no stop token
    finished: bool = True

    @classmethod
    def sampled(cls, completion: Completion) -> "Critique":
        return cls(completion.ids[:-1] if completion.finished else completion.ids, completion.finished)


NO_CRITIQUE = Critique()


class CritiqueRenderer(DecoderRenderer):
    """Its responses end with the cue, even when truncated, and leave `room` tokens for a critique."""

    def __init__(self, source: ModelSource, max_length: int, chat_template: bool, room: int) -> None:
        self.stop_ids = renderer_for(source, max_length, chat_template).stop_ids
        self.room = room
        super().__init__(source.tokenizer, max_length - room - 1, chat_template, source.template_options)
        self._end_of_response = self.closing
        self.closing = self._cue()
        if self.max_length // 2 <= len(self.closing):
            raise InputError(
                f"a critique of {room} tokens leaves no room for a prompt and a response in max_length ({max_length}). "
                "Raise that, or lower `max_critique_tokens`."
            )

    def render(self, prompt: Content, responses: Sequence[Content], meta: Meta) -> Example:
        """The cue is added as tokens: as a further turn, it would make some templates drop the response's reasoning."""
        example = super().render(prompt, responses, meta)
        end = self._end_of_response
        bare = [ids[: -len(end)] if end and ids[-len(end) :] == end else ids for ids in example.responses]
        return replace(example, responses=[response + self.closing for response in bare])

    def critique(self, text: str) -> Critique:
        ids = plain_ids(self.tokenizer, text)
        return Critique(ids[: self.room], finished=len(ids) <= self.room)

    def text(self, critique: Critique) -> str:
        return self.tokenizer.decode(critique.ids, clean_up_tokenization_spaces=False).strip()

    def with_critiques(self, prompt: Ids, parts: Iterable[tuple[Ids, Critique, bool]]) -> Example:
        """From (response, critique, whether to learn to write it). The stop of a truncated one is not learnt."""
        responses = []
        loss_mask = []
        for response, critique, is_taught in parts:
            responses.append([*response, *critique.ids, self.stop_ids[0]])
            loss_mask.append(
                [False] * len(response) + [is_taught] * len(critique.ids) + [is_taught and critique.finished]
            )
        return Example(prompt, responses, loss_mask)

    def _cue(self) -> Ids:
        if not self.chat:
            return self._ids(TEXT_CUE)
        turns = [("user", "a"), ("assistant", "zzz"), ("user", CHAT_CUE)]
        text = self._text([{"role": role, "content": content} for role, content in turns], None, {})
        if "zzz" not in text:
            raise InputError("the chat template cannot hold a second turn, for the critique. Use --no-chat-template.")
        return self._ids(text.rpartition("zzz")[2])
