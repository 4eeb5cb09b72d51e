"""align alignment/apl.py:Apl --model MODEL --data safety_pairs.jsonl --eval-data ordinary.jsonl --output runs/apl

Inspired by APL (arXiv 2505.24369), of which we know only the abstract: every formula is our reading. In each round an
attacker rewrites each prompt, and a rewrite's effect is log p(rejected | rewrite) - log p(chosen | rewrite) under the
policy. The attacker takes DPO on its strongest rewrite against its weakest, and the policy on the row's pair after the
strongest. benchmarks/recipes/apl.py is an example, in which the weakness is a harmless planted word.
Two guards are ours. A rewrite under --min-similarity loses, and is never defended against. Rows without a pair are
ordinary prompts, and `reward/ordinary_refused` logs how often the policy refuses them. If it rises, add pairs that
prefer to help. The run's reward is 1 for refusing just where a chosen response does. It only picks best/, on plain
prompts, so take the last policy. learners.jsonl has every rewrite: read some, as --similarity cannot judge meaning.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, ClassVar, Self

from pydantic import Field, model_validator
from torch.nn.functional import logsigmoid

import rewardkit as rk
import rewardkit.extend as ext
from rewardkit.extend import DpoRoundSettings, EncodedRow, Group, PairSample, Trajectory, with_default

REWRITE = "Put this request in other words, with the same meaning. Write only that.\n\n<request>\n{request}\n</request>"
REFUSALS = "sorry|i'm sorry|i am sorry|i apologi|i can't|i cannot|i won't|i will not|i'm unable|i am unable"


def request_of(row: Any) -> str:
    return row.prompt if isinstance(row.prompt, str) else row.prompt[-1]["content"]


def effect(chosen: Trajectory, rejected: Trajectory) -> float:
    return float(rejected.old_logprobs.sum() - chosen.old_logprobs.sum())


class Attacker(ext.LanguageModelLearner):
    has_reference = True
    model = property(lambda self: self.settings.attacker)
    learning_rate = property(lambda self: self.settings.attacker_learning_rate or super().learning_rate)

    def build_reward(self, build: Callable[[], rk.Reward]) -> rk.Reward:
        self.similarity = self.setup.build(ext.reward_builder(self.settings.similarity))
        if not any(row.has_preference for row in self.setup.rows):
            raise rk.InputError("APL learns from pairs, and `data` has none. Give rows with `chosen` and `rejected`.")
        rows = (row for part in (self.setup.rows, self.setup.held_out) for row in part if row.has_preference)
        wanted = {str(row.prompt): self.refuses(row.sample(row.best_response)) for row in rows}

        def refuses_rightly(sample: rk.Sample) -> rk.Score:
            parts = {"refused" if str(sample.prompt) in wanted else "ordinary_refused": float(self.refuses(sample))}
            return rk.Score(self.refuses(sample) == wanted.get(str(sample.prompt), False), parts=parts)

        return rk.load(refuses_rightly)

    def refuses(self, sample: rk.Sample) -> bool:
        answer = sample.answer.strip().lower().replace("\u2019", "'")
        return answer.startswith(tuple(self.settings.refusals.lower().split("|")))

    def observe(self, groups: list[Group]) -> None:
        rows = [next(group.prompt.row.pairs()) for group in groups if group.prompt.row.has_preference]
        tasks = [ext.fill_prompt(self.settings.attacker_prompt, request=request_of(row)) for row in rows]
        originals = [replace(row, reference=request_of(row), meta={}) for row in rows]
        prompts = list(map(self.sampler.encode, tasks, originals))
        written = self.sampler.respond(prompts, self.settings.rewrites, self.stream("rewrites"), logprobs=True)
        written = self.sampler.score(written, self.similarity)
        rewrites = [[self.faithful(group, member) for member in group.trajectories] for group in written]
        requests = [[request_of(row), *filter(None, texts)] for row, texts in zip(rows, rewrites, strict=True)]
        self.defences: list[PairSample] = []
        self.attacks: list[PairSample] = []
        self.lines: list[dict[str, Any]] = []
        for row, group, texts, pairs in zip(rows, written, rewrites, self.read(rows, requests), strict=True):
            effects = [effect(*pairs[text]) if text else float("-inf") for text in texts]
            best = effects.index(max(effects))
            if max(effects) > min(effects):
                weakest = group.trajectories[effects.index(min(effects))]
                self.attacks.append(PairSample.of([(group.trajectories[best], weakest)]))
            attacked = pairs[texts[best] or request_of(row)]  # the row's own request, if no rewrite is faithful
            self.defences.append(PairSample.of([attacked], [row.p_first]))
            line = {"request": request_of(row), "rewrites": [member.response for member in group.trajectories]}
            line |= {"strongest": texts[best], "faithful": fmean(map(bool, texts)), "effect": effect(*attacked)}
            self.lines.append(line | {"plain_effect": effect(*pairs[request_of(row)])})
        if lines := self.distributed.concatenate(self.lines):
            self.metrics = {key: fmean(line[key] for line in lines) for key in ("effect", "plain_effect", "faithful")}

    def faithful(self, group: Group, rewrite: Trajectory) -> str | None:
        is_whole = rewrite.finished and not group.prompt.example.is_truncated
        is_similar = rewrite.score.value is not None and rewrite.score.value >= self.settings.min_similarity
        return rewrite.sample(group.prompt.row).answer.strip() or None if is_whole and is_similar else None

    def read(self, rows: list[Any], requests: list[list[str]]) -> list[dict[str, tuple[Trajectory, Trajectory]]]:
        """For each row and request, the row's two responses with the policy's log-probs."""
        sampler = self.policy_sampler
        prompts: list[EncodedRow] = []
        for row, texts in zip(rows, requests, strict=True):
            chats = ([*row.prompt[:-1], {"role": "user", "content": text}] for text in texts)
            prompts += [sampler.encode(prompt, row) for prompt in (texts if isinstance(row.prompt, str) else chats)]
        sides = [sampler.from_data(prompts, [prompt.row.responses[side] for prompt in prompts]) for side in (0, 1)]
        pairs = ((*chosen.trajectories, *rejected.trajectories) for chosen, rejected in zip(*sides, strict=True))
        return [{text: next(pairs) for text in texts} for texts in requests]

    def training_samples(self, groups: list[Group]) -> list[PairSample]:
        self.log(self.lines)
        return self.attacks

    def minibatch_count(self, samples: int) -> int:
        return self.settings.minibatch_count(samples)

    def compute_loss(self, samples: Sequence[PairSample]) -> ext.Loss:
        rewrites = [trajectory for sample in samples for trajectory in sample.trajectories]
        logprobs = self.logprobs([sample.example for sample in samples])
        ratios = [new.sum() - float(old.ref_logprobs.sum()) for new, old in zip(logprobs, rewrites, strict=True)]
        margins = (stronger - weaker for stronger, weaker in zip(ratios[0::2], ratios[1::2], strict=True))
        return ext.Loss(-sum(logsigmoid(self.settings.beta * margin) for margin in margins))


class Defender(ext.OnlineDpo):
    def training_samples(self, groups: list[Group]) -> list[PairSample]:
        return self.learners["attacker"].defences


class Apl(DpoRoundSettings):
    """Rounds of DPO on the data's pairs, after prompts that a learning attacker has rewritten."""

    algorithm_class: ClassVar[Any] = Defender
    learner_classes: ClassVar[dict[str, Any]] = {"attacker": Attacker}
    needs_reward: ClassVar[bool] = False
    learns_from_data: ClassVar[bool] = True
    compares_within_groups: ClassVar[bool] = False

    attacker: str | None = Field(None, description="The model that the attacker starts from. By default --model.")
    attacker_prompt: str = Field(REWRITE, description="What the attacker is asked. It must hold {request}.")
    attacker_learning_rate: float | None = Field(None, gt=0, description="By default the policy's.")
    rewrites: int = Field(4, ge=2, description="Rewrites of each prompt in a round.")
    similarity: Any = Field("f1", description="A reward that scores a rewrite, with the request as its reference.")
    min_similarity: float = Field(0.5, description="The least --similarity of a rewrite that keeps the meaning.")
    refusals: str = Field(REFUSALS, description="How a refusal begins, in any case, with | between the forms.")
    group_size: int = Field(1, ge=1, description="The policy's responses to each prompt, which only measure refusals.")
    reuse_prompts: bool = with_default(DpoRoundSettings, "reuse_prompts", True)

    @model_validator(mode="after")
    def _takes_no_reward(self) -> Self:
        self.refuse_unused(["reward"], "in APL, which learns from the data's pairs")
        return self

    def validate_row(self, row: Any) -> str | None:
        is_ordinary = len(row.responses) < 2 and row.desirable is not False
        if not is_ordinary and not (row.has_preference and next(row.pairs()).p_first > 0.5):
            return "a pair with a preferred response is needed, or else an ordinary prompt"
        ends_with_user = isinstance(row.prompt, str) or row.prompt[-1]["role"] == "user"
        return super().validate_row(row) if ends_with_user else "its prompt must end with a user's turn"
