"""The offline trainer. A method says which units a row gives, and what their losses are."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rewardkit.alignment import offline_data
from rewardkit.alignment.offline_objectives import PairLogProbs
from rewardkit.alignment.policy import Writer, before_and_after, open_policy
from rewardkit.alignment.reference import ReferenceCache, held_reference, open_reference
from rewardkit.alignment.settings import OfflineSettings, SftSettings
from rewardkit.core.joining import regroup
from rewardkit.core.loading.specs import reward_builder
from rewardkit.engine.models.language_model import renderer_for
from rewardkit.engine.models.networks import Policy
from rewardkit.engine.tokens.examples import EncodedRow, encode_rows, require_samples
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.algorithm import Algorithm, Loss, Metrics
from rewardkit.engine.training.memory import MemoryRequirements, ModelFootprint, Rollouts
from rewardkit.engine.training.setup import Outcome, Prepared, Setup, Training
from rewardkit.generation.generator import Sampling
from rewardkit.generation.local.generator import LocalGenerator
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.curation.agreement import Agreement, row_credit
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row
from rewardkit.reward_models.frozen_policy import response_logprobs
from rewardkit.rollouts.prompts import prompts_to_show

#: Each response's summed log-prob under the reference.
Reference = Callable[[Sequence[Example]], Tensor]
SAMPLE_TOKENS = 48


def response_lengths(examples: Sequence[Example]) -> list[int]:
    """The tokens that are learnt."""
    return [
        max(1, sum(sum(example.loss_mask[n]) for n in places))
        if example.loss_mask
        else len(example.responses[places[0]])
        for example in examples
        for places in example.response_ranges
    ]


def with_settings(objective: Callable[..., Tensor], settings: Any) -> Callable[..., Tensor]:
    names = (name for name, it in inspect.signature(objective).parameters.items() if it.kind is it.KEYWORD_ONLY)
    return partial(objective, **{name: getattr(settings, name) for name in names})


class OfflineMethod(Algorithm[EncodedRow]):
    network: Policy

    def __init__(self, setup: Setup, policy: Policy, held_out: DiskDataset[EncodedRow], reference: Reference) -> None:
        super().__init__()
        self.network = policy
        self.held_out = held_out
        self.reference = reference
        self.settings: Any = setup.settings
        self.distributed = setup.distributed
        self.max_length = setup.max_length

    @staticmethod
    @abstractmethod
    def select(rows: Iterable[Row], drop_counts: DropCounts) -> Iterator[Row]:
        """A row for each unit."""

    @abstractmethod
    def judge(self, units: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        """Each unit's loss, and how much the policy likes each response."""

    def logprobs(self, examples: Sequence[Example]) -> Tensor:
        return response_logprobs(self.network(examples), examples)

    def forward(self, units: Sequence[EncodedRow]) -> Loss:
        losses, merits = self.judge(units)
        # Before a first update the policy is its reference, and rounding must not break those ties.
        liking = zip(
            units, regroup(merits.round(decimals=4).tolist(), [unit.row.responses for unit in units]), strict=True
        )
        labelled = [(unit.row, own) for unit, own in liking if unit.row.has_preference or unit.row.kind == "thumb"]
        metrics = {"accuracy": sum(row_credit(*it) for it in labelled)} if labelled else {}
        return Loss(losses.sum(), metrics | self._logged(merits))

    def evaluate(self, step: int) -> Metrics:
        def work(units: list[EncodedRow]) -> list[tuple[float, list[float]]]:
            losses, merits = (it.tolist() for it in self.judge(units))
            return list(zip(losses, regroup(merits, [unit.row.responses for unit in units]), strict=True))

        agreement = Agreement()
        total = 0.0
        count = 0.0
        for chunk in chunks(self.held_out):
            found = self.distributed.map(lambda share: self.network.infer(work, share), chunk)
            for unit, (loss, merits) in zip(chunk, found, strict=True):
                agreement.add_all(unit.row, merits)
                total = total + loss
                count = count + self.count(unit)
        return {"loss": total / count, **agreement.metrics()} if count else {}

    def _logged(self, merits: Tensor) -> dict[str, float]:
        return {}


class Imitation(OfflineMethod):
    """The mean loss of all response tokens in a step."""

    has_baseline = True
    select = staticmethod(offline_data.demonstrations)

    def count(self, unit: EncodedRow) -> float:
        return response_lengths([unit.example])[0]

    def judge(self, units: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        logprobs = self.logprobs([unit.example for unit in units])
        return -logprobs, logprobs


class PairMethod(OfflineMethod):
    """The mean of an objective over pairs."""

    select = staticmethod(offline_data.pairs)

    def __init__(self, *arguments: Any, objective: Callable[..., Tensor]) -> None:
        super().__init__(*arguments)
        self.objective = with_settings(objective, self.settings)

    def judge(self, units: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [unit.example for unit in units]
        rows = [unit.row for unit in units]
        reference = self.reference(examples)
        policy = self.logprobs(examples)
        lengths = policy.new_tensor(response_lengths(examples))
        chances = policy.new_tensor([row.p_first for row in rows])
        gaps = policy.new_tensor([row.scores[0] - row.scores[1] if row.scores else math.nan for row in rows])
        pair = PairLogProbs.of(policy.view(-1, 2), reference.view(-1, 2), lengths.view(-1, 2), chances, gaps)
        return self.objective(pair), policy - reference if self.settings.uses_reference else policy / lengths

    def _logged(self, merits: Tensor) -> dict[str, float]:
        chosen, rejected = merits.view(-1, 2).sum(0).tolist()
        ratio = {"chosen_log_ratio": chosen} if self.settings.uses_reference else {}
        return {"reward_gap": self.settings.beta * (chosen - rejected), **ratio}


def prepare(setup: Setup, settings: OfflineSettings, trainer: Any, calls: CallCount) -> Prepared:
    """`trainer` is a method's class, or an objective on pairs."""
    build = trainer if isinstance(trainer, type) else partial(PairMethod, objective=trainer)
    select = getattr(trainer, "select", PairMethod.select)
    cache = getattr(settings, "reference_cache", None)
    renderer = renderer_for(setup.source, setup.max_length, setup.chat_template)
    rows = setup.rows
    held_out_rows = setup.held_out
    reward = None if settings.reward is None else reward_builder(settings.reward)
    if reward:
        rows, held_out_rows = offline_data.ordered_by(reward, setup, calls)
    if isinstance(settings, SftSettings) and settings.all_turns:
        select = offline_data.whole_dialogues
    units = require_samples(
        encode_rows(select(rows, setup.drop_counts), renderer, setup.drop_counts), setup.drop_counts
    )
    held_out = DiskDataset(
        encode_rows(
            select(held_out_rows, setup.held_out_drop_counts), renderer, setup.held_out_drop_counts, for_testing=True
        )
    )

    def reference(policy: Policy) -> Reference:
        if not settings.uses_reference:
            return lambda examples: torch.zeros(len(response_lengths(examples)), device=policy.device)
        if cache is None:
            token_logprobs = open_reference(setup, policy)
            return lambda examples: response_logprobs(token_logprobs(examples, 1.0), examples)
        cached = ReferenceCache(Path(cache), setup)
        examples = (unit.example for unit in chain(units, held_out))
        setup.before_training.append(
            lambda: cached.fill(policy, examples, len(units) + len(held_out), response_logprobs)
        )
        return lambda examples: cached(examples).to(policy.device)

    def start() -> Training:
        policy = open_policy(setup, renderer)
        method = build(setup, policy, held_out, reference(policy))
        sampling = Sampling(min(SAMPLE_TOKENS, setup.max_length // 2))
        writer = Writer(setup, LocalGenerator(policy, renderer.stop_ids), renderer, sampling)
        count = getattr(setup.settings, "report_samples", 0)  # the plan for memory may have left them out
        prompts = prompts_to_show(held_out_rows or rows, count, renderer, sampling.max_new_tokens)
        before = writer.first_responses(prompts)

        def finish() -> Outcome:
            samples = before_and_after(prompts, before, writer.first_responses(prompts))
            return Outcome(setup.manifest("policy"), tables={"Responses before and after": samples})

        return Training(method, finish)

    models = [ModelFootprint("policy", setup.source, "CausalLM", trained=True)]
    if settings.uses_reference and not cache:
        models += held_reference(setup)
    shown = Rollouts(1, setup.max_length, setup.max_length) if settings.report_samples else None
    return Prepared(MemoryRequirements(models, units, rollouts=shown), start)
