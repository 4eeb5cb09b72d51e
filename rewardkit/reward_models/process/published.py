"""The layouts of published process reward models, each as its publisher scores it."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from rewardkit.core.errors import InputError
from rewardkit.core.types import Content, as_messages, as_text
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.tokens.rendering import DecoderRenderer, Meta
from rewardkit.reward_models.process.layout import Layout, Solution, read_at_ends

_QWEN_SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."


class _Chat(Layout):
    def __init__(self, source: ModelSource) -> None:
        super().__init__(source)
        self.renderer = DecoderRenderer(source.tokenizer, source.context, True, source.template_options)
        if not self.renderer.chat:
            raise InputError(f"this layout is a chat, and {source.name} has no chat template. Check `layout`.")


class Qwen(_Chat):
    """A token classifier. The response is one turn, with a token of its own after each step."""

    def __init__(self, source: ModelSource, step_tag: str = "<extra_0>") -> None:
        super().__init__(source)
        self.tag = self.tokenizer.encode(step_tag, add_special_tokens=False)
        if len(self.tag) != 1:
            raise InputError(f"{step_tag!r} is not one token of {source.name}. Name the right one as `step_tag`.")

    def encode(self, prompt: Content, steps: Sequence[str], meta: Meta) -> Solution:
        turns = as_messages(prompt, "user")
        if not any(turn["role"] == "system" for turn in turns):
            turns = [{"role": "system", "content": _QWEN_SYSTEM}, *turns]
        rendered = self.renderer.render(turns, [], meta)
        return read_at_ends(rendered.prompt, (self.ids(step) + self.tag for step in steps), rendered.omits_text)


class Trl(Layout):
    """A token classifier from TRL's PRMTrainer. The prompt, each step and each tag are encoded apart."""

    def __init__(self, source: ModelSource, step_tag: str = "\n") -> None:
        super().__init__(source)
        self.tag = self.tokenizer.encode(step_tag, add_special_tokens=False)
        if not self.tag:
            raise InputError(f"the tokenizer of {source.name} drops {step_tag!r}. Name the right `step_tag`.")

    def encode(self, prompt: Content, steps: Sequence[str], meta: Meta) -> Solution:
        opening = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        return read_at_ends(opening + self.ids(as_text(prompt, "user")), (self.ids(step) + self.tag for step in steps))


class MathShepherd(Layout):
    """A language model. A tag ends each step's line, and the next token would be the verdict."""

    def __init__(self, source: ModelSource, step_tag: str = "ки", good: str = "+", bad: str = "-") -> None:
        super().__init__(source)
        self.tag = step_tag
        self.outputs = _outputs(self.ids(f"{good} {bad}"), source)

    def encode(self, prompt: Content, steps: Sequence[str], meta: Meta) -> Solution:
        text = as_text(prompt, "user")
        tag_ends = []
        for n, step in enumerate(steps):
            text += ("\n" if n else " ") + f"{step} {self.tag}"
            tag_ends.append(len(text) - 1)
        # Found by offset, as a step may spell out the tag.
        encoded = self.tokenizer(text, split_special_tokens=True, return_offsets_mapping=True, verbose=False)
        spans = enumerate(encoded["offset_mapping"])
        last_token = {offset: n for n, (start, end) in spans for offset in range(start, end)}
        if any(offset not in last_token for offset in tag_ends):
            raise InputError(f"the tokenizer of {self.source.name} drops {self.tag!r}. Name the right `step_tag`.")
        return Solution([], [encoded["input_ids"]], verdicts=[last_token[offset] for offset in tag_ends])


class Rlhflow(_Chat):
    """A language model. Each step is a user's turn, and each earlier one has been answered with the good token."""

    def __init__(self, source: ModelSource, good: str = "+", bad: str = "-") -> None:
        super().__init__(source)
        self.good = good
        self.outputs = _outputs(self.ids(good) + self.ids(bad), source)

    def encode(self, prompt: Content, steps: Sequence[str], meta: Meta) -> Solution:
        turns = []
        rendered = []
        for n, step in enumerate(steps):
            turns.append({"role": "user", "content": step if n else f"{as_text(prompt, 'user')} {step}"})
            rendered.append(self.renderer.render(turns, [], {}))
            turns.append({"role": "assistant", "content": self.good})
        ids = rendered[-1].prompt
        if any(ids[: len(example.prompt)] != example.prompt for example in rendered):
            raise InputError("the chat template rewrites earlier turns, so this is not RLHFlow's layout")
        verdicts = [len(example.prompt) - 1 for example in rendered]
        return Solution([], [ids], omits_text=rendered[-1].omits_text, verdicts=verdicts)


def _outputs(good_and_bad: list[int], source: ModelSource) -> tuple[int, int]:
    if len(good_and_bad) != 2 or good_and_bad[0] == good_and_bad[1]:
        raise InputError(f"`good` and `bad` must be two different single tokens of {source.name}. Name those.")
    return good_and_bad[1], good_and_bad[0]


def with_qwen_head(model: Any, source: ModelSource) -> Any:
    """Its head has two layers. Building that here spares running the code that comes with the weights."""
    width = model.config.hidden_size
    model.score = nn.Sequential(nn.Linear(width, width, device="meta"), nn.ReLU(), nn.Linear(width, 2, device="meta"))
    names = list(model.score.state_dict())
    stored = source.stored_weights([f"score.{name}" for name in names])
    model.score.load_state_dict(dict(zip(names, stored, strict=True)), assign=True)
    return model


CLASSIFIER_LAYOUTS: dict[str, type[Layout]] = {"qwen": Qwen, "trl": Trl}
LAYOUTS: dict[str, type[Layout]] = CLASSIFIER_LAYOUTS | {"math-shepherd": MathShepherd, "rlhflow": Rlhflow}
