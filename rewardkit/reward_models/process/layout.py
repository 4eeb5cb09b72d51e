"""A solution as tokens, with the positions at which its verdicts are read."""

import os.path
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content
from rewardkit.engine.models.loading.language_model import renderer_for
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.packing import Example, Ids
from rewardkit.engine.tokens.rendering import DecoderRenderer, EncoderRenderer, Meta, Renderer, plain_ids

# Saved models were trained on these words, so a change needs a new format version.
STEP_QUESTION = "\nRight?"
FINAL_QUESTION = "\n\nAnswer right?"
RATIONALE_LEAD = "\nCheck:"
WRONG = " No"
RIGHT = " Yes"


@dataclass(frozen=True)
class Solution(Example):
    """A prompt and one response. Positions count from the response's start."""

    verdicts: Sequence[int] = ()  # one for each step, and then the final one if the layout has it
    #: By step: the position from which its rationale is written, and the tokens to write.
    rationales: Mapping[int, tuple[int, Ids]] = field(default_factory=dict)


def read_at_ends(prompt: Ids, pieces: Iterable[Ids], omits_text: bool = False) -> Solution:
    pieces = list(pieces)
    ends = [length - 1 for length in accumulate(map(len, pieces))]
    return Solution(prompt, [[id for piece in pieces for id in piece]], omits_text=omits_text, verdicts=ends)


class Layout(ABC):
    #: The outputs that stand for a wrong and a right step: tokens, or a head's labels.
    outputs = (0, 1)
    has_final = False

    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.tokenizer = source.tokenizer

    @abstractmethod
    def encode(self, prompt: Content, steps: Sequence[str], meta: Meta) -> Solution:
        """The whole solution, with no truncation."""

    def ids(self, text: str) -> Ids:
        return plain_ids(self.tokenizer, text)


class QuestionLayout(Layout):
    """A question follows each step. Its answer is read and never fed back, so all steps can go in one pass."""

    has_final = True

    def __init__(self, source: ModelSource, chat_template: bool, is_generative: bool) -> None:
        super().__init__(source)
        self.question = self.ids(STEP_QUESTION)
        self.final_question = self.ids(FINAL_QUESTION)
        self.renderer: Renderer
        if is_generative:
            self.renderer = policy_renderer = renderer_for(source, source.context, chat_template)
            self.stop_ids = policy_renderer.stop_ids
            self.lead = self.ids(RATIONALE_LEAD)
            opening, self.outputs = self._verdict_tokens()
            self.question += opening
            self.final_question += opening
        elif source.is_decoder:
            self.renderer = DecoderRenderer(source.tokenizer, source.context, chat_template, source.template_options)
        else:
            self.renderer = EncoderRenderer(source.tokenizer, source.context, "pair")
            self.question = self.final_question = self.renderer.closing or self.question

    def encode(self, prompt: Content, steps: Sequence[str], meta: Meta) -> Solution:
        rendered = self.renderer.render(prompt, [], meta)
        texts = [step if n == 0 and self.renderer.chat else f"\n\n{step}" for n, step in enumerate(steps)]
        pieces = [*(self.ids(text) + self.question for text in texts), self.final_question]
        return read_at_ends(rendered.prompt, pieces, rendered.omits_text)

    def before_rationale(self, solution: Solution, step: int) -> Ids:
        return solution.prompt + solution.responses[0][: self._end_of(solution, step)] + self.lead

    def with_rationale(self, solution: Solution, step: int, rationale: Ids) -> Solution:
        """Insert a step's rationale. Call this for the steps in order.

        The stop token is a target but not an input, as some models take it for the start of a new text.
        """
        [response] = solution.responses
        end = self._end_of(solution, step)
        added = self.lead + rationale
        return replace(
            solution,
            responses=[response[:end] + added + response[end:]],
            verdicts=[position + len(added) * (position >= end) for position in solution.verdicts],
            rationales={**solution.rationales, step: (end + len(self.lead) - 1, [*rationale, self.stop_ids[0]])},
        )

    def _end_of(self, solution: Solution, step: int) -> int:
        return solution.verdicts[step] + 1 - len(self.question)

    def _verdict_tokens(self) -> tuple[Ids, tuple[int, int]]:
        """The common prefix of the two verdicts' tokens, and the first token of each after it."""
        wrong, right = (self.ids(STEP_QUESTION + word)[len(self.question) :] for word in (WRONG, RIGHT))
        shared = len(os.path.commonprefix([wrong, right]))
        if shared == min(len(wrong), len(right)):
            raise InputError(f"the tokenizer cannot tell{RIGHT} from{WRONG}. Use --head classifier.")
        return wrong[:shared], (wrong[shared], right[shared])
