r"""RuscaRL (arXiv 2508.16949): show the policy part of its rubric while it explores, and train it without.

    align alignment/ruscarl.py:RuscaRL --model MODEL --data prompts.jsonl --reward judges/checklist.yaml --output OUT

The criteria are the checklist judge's: from its spec, or from each row's `criteria`. Any other reward needs that
column. Response i of a group of G is sampled with round(fraction * criteria) of them, at random, in its system prompt:

    fraction = (G - i) / (G - 1) * sigmoid(-steepness * (progress - midpoint))

From the authors' code: that schedule, and GRPO on the plain prompt, with old log-probs recomputed on it and no
importance weight; G = 8 and a KL weight of 0.001.
Ours: the hint's wording, and `--hints-in user`. The learning rate is this package's, which follows the model's size
and LoRA; the authors use 1e-6 for 7B. `--top-p` and `--top-k` are refused, as a hinted token may lie outside them.
"""

import math
from typing import Any, Literal

from numpy.random import Generator
from pydantic import Field

from rewardkit.extend import EncodedRow, Grpo, GrpoSettings, criteria_of, fill_prompt, with_default

HINT = (
    "A good response to this request meets the points below. Use them, but do not mention or quote this list.\n"
    "<points>\n{criteria}\n</points>"
)


def hint_counts(criteria: int, group_size: int, progress: float, midpoint: float, steepness: float) -> list[int]:
    """How many criteria each response of a group is shown."""
    decay = (1 + math.tanh(-steepness * (progress - midpoint) / 2)) / 2  # the sigmoid, with no overflow
    return [round((group_size - i) / (group_size - 1) * decay * criteria) for i in range(1, group_size + 1)]


class Scaffolded(Grpo):
    settings: "RuscaRL"

    def hinted_prompts(self, prompt: EncodedRow, random: Generator) -> list[Any]:
        settings = self.settings
        criteria = criteria_of(self.source.reward, prompt.row)
        lines = [f"- {item.text}" if item.weight >= 0 else f"- Avoid this: {item.text}" for item in criteria]
        counts = hint_counts(
            len(lines), settings.group_size, self.progress, settings.hint_midpoint, settings.hint_steepness
        )
        choices = [random.choice(len(lines), count, replace=False) for count in counts if count]
        shown = ["\n".join(lines[index] for index in choice) for choice in choices]
        hints = [fill_prompt(settings.hint_template, criteria=text) for text in shown]
        return [self.with_hint(prompt.row.prompt, hint) for hint in hints]

    def with_hint(self, prompt: Any, hint: str) -> Any:
        """A model with no chat template continues its prompt, so the hint goes before that."""
        in_system = self.settings.hints_in == "system"
        if isinstance(prompt, str) and not (in_system and self.sampler.has_chat_template):
            return f"{hint}\n\n{prompt}"
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        first, *others = messages
        if in_system and first["role"] == "system":
            return [{**first, "content": f"{first['content']}\n\n{hint}"}, *others]
        if in_system:
            return [{"role": "system", "content": hint}, *messages]
        *earlier, last = messages
        return [*earlier, {**last, "content": f"{hint}\n\n{last['content']}"}]


class RuscaRL(GrpoSettings):
    """GRPO whose early rollouts see some of the rubric's criteria."""

    algorithm_class = Scaffolded
    beta: float = with_default(GrpoSettings, "beta", 0.001)
    hint_midpoint: float = Field(0.2, ge=0, le=1, description="The fraction of the run at which hints are halved.")
    hint_steepness: float = Field(125.0, gt=0, description="How sharply hints fade around --hint-midpoint.")
    hint_template: str = Field(HINT, pattern=r"\{criteria\}", description="The hint, with {criteria} in it.")
    hints_in: Literal["system", "user"] = Field(
        "system", description="The system prompt, or the last user turn, for a template that has no system role."
    )
