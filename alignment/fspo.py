"""align alignment/fspo.py:Fspo --model MODEL --reward exact --nli-model NLI --data questions.jsonl --output runs/fspo

FSPO (arXiv 2505.24630): GRPO in which each sentence of the reasoning is checked against the row's `evidence`.

    s   = +1 if the evidence entails the sentence with a probability over 0.5, and otherwise -1
    A_t = A if s * A >= 0, and otherwise -A

So a supported sentence always gains, and any other loses. --reward scores the answer alone, and gives GRPO's A. A row
whose `evidence` is empty has s = 0, which is plain GRPO.

The rule and the defaults are from the authors' code. They give s = +1 to all that follows the reasoning, even a wrong
answer; we give it 0. It is our reading that a response with no reasoning tags reasons in all but its last sentence.
They use HHEM, which needs its own code: wrap it as an --entailment function, or give a stock --nli-model.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor

from rewardkit import InputError, Reward, Sample, Score, Span
from rewardkit.extend import Group, Grpo, GrpoSettings, Origin, Row, Spec, reward_builder, with_default

SENTENCE = re.compile(r"\S.*?(?:[.!?](?=\s)|[\u3002\uff01\uff1f]|(?=[ \t\r]*$))", re.MULTILINE)


def reasoning_sentences(sample: Sample) -> list[tuple[int, int]]:
    text = sample.response_text
    if sample.reasoning is None:
        return [match.span() for match in SENTENCE.finditer(text)][:-1]
    reasoning = sample.reasoning.strip()
    start = text.index(reasoning)
    return [match.span() for match in SENTENCE.finditer(text, start, start + len(reasoning))]


class Support(Reward):
    """Its value is always 0. Its spans hold s."""

    reads = ("evidence",)
    bounds = (0.0, 0.0)

    def __init__(self, entailment: Reward, is_classifier: bool) -> None:
        self.name = "support"
        self.entailment = entailment
        self.is_classifier = is_classifier

    def score(self, samples: Sequence[Sample]) -> list[Score]:
        places = [reasoning_sentences(sample) if sample.meta.get("evidence") else [] for sample in samples]
        claims = [claim for sample, own in zip(samples, places, strict=True) for claim in self.claims(sample, own)]
        verdicts = iter(self.entailment.score(claims) if claims else [])
        return [self.joined(own, [next(verdicts) for _ in own]) for own in places]

    def claims(self, sample: Sample, places: list[tuple[int, int]]) -> list[Sample]:
        evidence = sample.meta.get("evidence")
        premise = "\n".join(evidence) if isinstance(evidence, list) else str(evidence)
        return [Sample(premise, sample.response_text[start:end]) for start, end in places]

    def joined(self, places: list[tuple[int, int]], verdicts: list[Score]) -> Score:
        if failed := [verdict for verdict in verdicts if verdict.value is None]:
            return Score(None, failed[0].reason, response_fault=failed[0].response_fault)
        signs = [1.0 if self.probability(verdict) > 0.5 else -1.0 for verdict in verdicts]
        spans = [Span(*place, sign) for place, sign in zip(places, signs, strict=True)]
        return Score(0.0, spans=spans, truncated=any(verdict.truncated for verdict in verdicts))

    def probability(self, verdict: Any) -> float:
        if self.is_classifier:  # its value is one logit, and its parts are all of them
            logits = torch.tensor(list(verdict.parts.values()) or [verdict.value, 0.0])
            return float((verdict.value - logits.logsumexp(0)).exp())
        if not 0 <= verdict.value <= 1:
            raise InputError(f"--entailment gave {verdict.value:g}. It must give a probability.")
        return verdict.value


class SupportSpec(Spec):
    entailment: Any
    is_classifier: bool

    def builder(self, origin: Origin) -> Callable[[], Reward]:
        build = reward_builder(self.entailment, origin)
        return lambda: Support(build(), self.is_classifier)


def flipped(advantages: Tensor, signs: Tensor) -> Tensor:
    return torch.where(signs * advantages >= 0, advantages, -advantages)


class FactualGrpo(Grpo):
    def advantages(self, groups: list[Group]) -> list[list[Tensor]]:
        parts = {name for group in groups for member in group.trajectories for name in member.score.parts}
        if any(self.distributed.concatenate(name.endswith("mean_span") for name in parts - {"support/mean_span"})):
            raise InputError("--reward gives spans of its own, which would count as evidence. Use one that has none.")
        return [
            [flipped(own, member.span_rewards) for own, member in zip(advantages, group.trajectories, strict=True)]
            for advantages, group in zip(super().advantages(groups), groups, strict=True)
        ]


class Fspo(GrpoSettings):
    """GRPO in which a sentence of the reasoning gains if the row's evidence supports it, and otherwise loses."""

    algorithm_class: ClassVar[Any] = FactualGrpo

    nli_model: Any = Field(None, description="A classifier of (premise, hypothesis) pairs.")
    nli_label: str = Field("entailment", description="Which output of --nli-model means entailment.")
    entailment: Any = Field(None, description="Or a reward: the probability that its prompt entails its response.")
    step_rewards: Literal["custom"] = Field("custom", description="The sentences' signs are the step rewards.")
    beta: float = with_default(GrpoSettings, "beta", 0.001)

    @model_validator(mode="after")
    def _checks_sentences(self) -> Self:
        if (self.nli_model is None) == (self.entailment is None) or self.has_episodes:
            raise ValueError("FSPO needs one of `nli_model` and `entailment`, and takes no `environment` or `tools`.")
        self.refuse_unused(["spans_replace_value"] + ["nli_label"] * (self.nli_model is None), "here")
        classifier = {"type": "model", "path": self.nli_model, "label": self.nli_label, "input": "pair"}
        check = {"entailment": self.entailment or classifier, "is_classifier": self.entailment is None}
        vars(self)["reward"] = [self.reward, {"type": SupportSpec, **check}]
        return self

    def validate_row(self, row: Row) -> str | None:
        return None if "evidence" in row.meta else "`evidence` is needed: a text or a list of texts, which may be empty"
