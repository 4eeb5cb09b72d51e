"""Splitting a response into reasoning and answer, in the format of each family of models."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParsedResponse:
    """A response split into reasoning and answer. Reasoning that never closes has no answer."""

    reasoning: str | None
    answer: str
    is_closed: bool = True
    gap: str = ""  # the whitespace between the closing tag and the answer

    @property
    def tagged(self) -> str:
        """As one text in `<think>` tags, which splits into the same answer whichever model wrote it."""
        reasoning = self.reasoning or ""
        while THINK.closing_tag in reasoning:
            reasoning = reasoning.replace(THINK.closing_tag, "")
        closing = THINK.closing_tag + self.gap + self.answer if self.is_closed else ""
        return THINK.opening_tag + reasoning + closing


@dataclass(frozen=True)
class ReasoningFormat:
    opening_tag: str
    closing_tag: str
    #: Control text between the closing tag and the answer, in order. Any of it may be absent.
    answer_headers: tuple[str, ...] = ()
    answer_footer: str = ""

    def opens(self, text: str) -> bool:
        """Whether the text begins as this format does, with reasoning or with an answer's header."""
        return text.lstrip().startswith((self.opening_tag, *self.answer_headers[-1:]))

    def split(self, text: str) -> ParsedResponse:
        """Split off the reasoning at the start, which may be several blocks. A tag inside the answer is text."""
        if not self.opens(text):
            return ParsedResponse(None, text)
        blocks = []
        rest = text
        while rest.lstrip().startswith(self.opening_tag):
            block, is_closed, rest = rest.lstrip().removeprefix(self.opening_tag).partition(self.closing_tag)
            blocks.append(block)
            if not is_closed:
                return ParsedResponse("\n".join(blocks), "", is_closed=False)
            for header in self.answer_headers[:-1]:
                rest = rest.removeprefix(header)
        gap = rest[: len(rest) - len(rest.lstrip())]
        answer = rest.lstrip().removeprefix("".join(self.answer_headers[-1:])).removesuffix(self.answer_footer)
        return ParsedResponse("\n".join(blocks) if blocks else None, answer, gap=gap)


THINK = ReasoningFormat("<think>", "</think>")
FORMATS = (
    THINK,  # Qwen3, DeepSeek, GLM, Nemotron, OLMo
    ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>", ("<|start|>assistant", "<|channel|>final<|message|>")),
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    ReasoningFormat("to=self<|message|>", "<|eom|>", ("<|start|>assistant", "to=user<|message|>")),  # Muse
    ReasoningFormat(
        "<|content_thinking|>", "<|end_message|>", ("<|message_model|>", "<|content_text|>"), "<|end_message|>"
    ),  # Inkling
)


def opens_reasoning(text: str) -> bool:
    """Whether the text begins as any family's format does."""
    return any(reasoning_format.opens(text) for reasoning_format in FORMATS)


def split_reasoning(text: str, preferred_format: ReasoningFormat | None = None) -> ParsedResponse:
    """Split text from any model. A closing tag with no opening one closes a block that the prompt opened."""
    for reasoning_format in (preferred_format, *FORMATS):
        if reasoning_format and reasoning_format.opens(text):
            return reasoning_format.split(text)
    for reasoning_format in FORMATS:
        before, is_closed, _ = text.partition(reasoning_format.closing_tag)
        # A format with headers closes other messages with the same tag.
        if is_closed and reasoning_format.opening_tag not in before and not reasoning_format.answer_headers:
            return reasoning_format.split(reasoning_format.opening_tag + text)
    return ParsedResponse(None, text)


def split_continuation(prompt: str, text: str) -> ParsedResponse | None:
    """Split a text that continues `prompt`. None unless the prompt ends by opening reasoning."""
    for reasoning_format in FORMATS:
        if prompt.rstrip().endswith(reasoning_format.opening_tag):
            return reasoning_format.split(reasoning_format.opening_tag + text)
    return None
