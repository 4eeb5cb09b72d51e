r"""Critique-GRPO (arXiv 2506.03106): the policy rewrites its responses from critiques, and learns from the best.

    align alignment/critique_grpo.py:CritiqueGrpo --model MODEL --data gsm8k.jsonl --reward math --output OUT

Each of a group's 7 responses is critiqued and rewritten. The first rewrite with the highest score joins the group,
under the plain prompt. With A = reward - the mean of all 8, and p a token's probability under the plain prompt:

    loss = -A * p / p_old for the policy's own tokens,   -A * p / (p + 0.1) for the rewrite's

From the authors' code: all of that, with no clip and no KL; losses summed and divided by the length limit; an entropy
bonus of 0.001; and a verdict with the true answer as the critique. A rewrite can then copy that answer without
reasoning, so read some: they are the lines of rollouts.jsonl that have a `guided_prompt`.
Ours: the wording; one update in a step, as nothing is clipped; an entropy bonus that is estimated from the policy's own
sampled tokens; and with `--critique reward`, the model that critiques is the reward itself, such as a judge.
"""

from collections.abc import Sequence
from typing import Any, Literal

from numpy.random import Generator
from pydantic import Field
from torch import Tensor

import rewardkit as rk
from rewardkit.extend import Group, Grpo, GrpoSettings, Row, Tokens, Trajectory, fill_prompt, with_default

REWRITE = (
    "{prompt}\n\nHere is an earlier attempt, and feedback on it.\n<attempt>\n{response}\n</attempt>\n"
    "<feedback>\n{critique}\n</feedback>\nWrite a better response to the request above, complete in itself. "
    "Work it out from the start, and do not mention the attempt or the feedback."
)


def shaped(tokens: Tokens, *, shaping: float, entropy_bonus: float) -> Tensor:
    """A rewrite's token weighs most where its probability is `shaping`: unfamiliar, but within reach."""
    if tokens.is_guided:
        probabilities = tokens.logprobs.exp()
        return -tokens.advantages * probabilities / (probabilities + shaping)
    # In expectation, the gradient of ratio * -log p is that of the entropy.
    return -(tokens.advantages - entropy_bonus * tokens.logprobs.detach()) * tokens.ratio


def answer_of(row: Row | rk.Sample) -> str:
    """Of a worked solution that ends on "#### 18", as in GSM8K, only the 18. Empty if there is none."""
    reference = row.meta.get("answer") if row.reference is None else row.reference
    return "" if reference is None else str(reference).rpartition("####")[2].strip()


def critique_of(sample: rk.Sample, score: rk.Score, kind: str) -> str:
    if kind == "reward":
        if score.critique is None:
            raise rk.InputError("the reward wrote no critique. Use a judge, or choose another --critique.")
        return score.critique
    if score.value not in (0, 1):
        raise rk.InputError(f"a verdict needs a reward of 0 or 1, not {score.value:g}. Choose --critique reward.")
    verdict = "Right." if score.value else "Wrong."
    if kind == "verdict":
        return verdict
    return f"{verdict} The answer is {answer_of(sample)}"


class Rewriting(Grpo):
    settings: "CritiqueGrpo"

    def retry_prompts(self, group: Group, random: Generator) -> list[Any]:
        scored = group.where(lambda trajectory: trajectory.score.value is not None)
        scores = [trajectory.score for trajectory in scored.trajectories]
        try:
            return list(map(self.rewrite_prompt, scored.samples(), scores))
        except rk.InputError as error:
            raise rk.InputError(f"{group.prompt.row.where}: {error}") from None

    def rewrite_prompt(self, sample: rk.Sample, score: rk.Score) -> Any:
        """The last turn grows, and earlier ones stay. A reasoning model is shown its answer alone."""
        texts = {
            "response": sample.without_reasoning().response_text,
            "critique": critique_of(sample, score, self.settings.critique),
        }
        if isinstance(sample.prompt, str):
            return fill_prompt(self.settings.rewrite_template, prompt=sample.prompt, **texts)
        *earlier, last = sample.prompt
        content = fill_prompt(self.settings.rewrite_template, prompt=last["content"], **texts)
        return [*earlier, {**last, "content": content}]

    def kept_retries(self, retries: Sequence[Trajectory]) -> list[Trajectory]:
        scored = [retry for retry in retries if retry.score.value is not None]
        return sorted(scored, key=lambda retry: -(retry.score.value or 0.0))[:1]


class CritiqueGrpo(GrpoSettings):
    """GRPO in which each group gains the best of the policy's rewrites from critiques."""

    algorithm_class = Rewriting
    loss: Any = with_default(GrpoSettings, "loss", shaped)
    advantage: Any = with_default(GrpoSettings, "advantage", "group-mean")
    scale_rewards: bool = with_default(GrpoSettings, "scale_rewards", False)
    averaging: Literal["sequence", "tokens", "fixed"] = with_default(GrpoSettings, "averaging", "fixed")
    group_size: int = with_default(GrpoSettings, "group_size", 7)
    beta: float = with_default(GrpoSettings, "beta", 0.0)
    minibatches: int = with_default(GrpoSettings, "minibatches", 1)
    critique: Literal["reference", "verdict", "reward"] = Field(
        "reference", description="Right or wrong, with the row's answer; that verdict alone; or the reward's own text."
    )
    rewrite_template: str = Field(REWRITE, description="Asks for a rewrite, from {prompt}, {response} and {critique}.")
    shaping: float = Field(0.1, gt=0, description="c in the weight p / (p + c) of a rewrite's tokens.")
    entropy_bonus: float = Field(0.001, ge=0, description="The weight of the policy's entropy, for each token.")

    @property
    def learns_from_reference(self) -> bool:
        return self.beta > 0 or self.loss is not shaped or self.advantage != "group-mean"

    def validate_row(self, row: Row) -> str | None:
        if self.critique == "reference" and row.prompt and not answer_of(row):
            return "a `reference` is needed for the critique to show, unless you choose another --critique"
        return super().validate_row(row)
