"""align alignment/gepo.py:Gepo --model MODEL --data groups.jsonl --output runs/gepo

Inspired by Group Equivalent Preference Optimization, which is part of OORL. (`align grpo --ratio gepo` is another
method of the same name.) A row has several right responses W, which are equivalent, and several wrong ones L. With r a
response's implicit reward, beta * log(policy / reference):

    loss = -log sigmoid(the mean of r over W - the mean of r over L) + variance_weight * the variance of r over W

We know the paper from its abstract only, so the formula and both defaults are our reading. The paper adds this loss to
on-policy RL for code translation. Here it is a run of its own, which can come before or after `align grpo`.

A row needs `responses` with `scores` of two values, such as 1 and 0, or a --reward that passes or fails each. A pair of
chosen and rejected works too, and gives DPO.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from rewardkit.extend import EncodedRow, OfflineAlgorithm, OfflineSettings, Row


def group_loss(rewards: Tensor, is_right: Tensor, variance_weight: float) -> Tensor:
    right = rewards[is_right]
    margin = right.mean() - rewards[~is_right].mean()
    return -torch.nn.functional.logsigmoid(margin) + variance_weight * right.var(correction=0)


class GroupEquivalence(OfflineAlgorithm):
    @classmethod
    def select(cls, settings: Any, rows: Iterable[Row], drop_counts: Any) -> Iterator[Row]:
        """Each row with the score 1 for a right response, and 0 for a wrong one."""
        for row in rows:
            decided = [(better, worse, sureness) for better, worse, sureness in row.comparisons() if sureness > 0.5]
            right = {better for better, _, _ in decided}
            wrong = {worse for _, worse, _ in decided}
            if not decided:
                drop_counts.add("dropped, as their responses are all right or all wrong", row.where)
            elif right & wrong or any(sureness < 1 for _, _, sureness in decided):
                drop_counts.bad_row(f"{row.where}: each response must be right or wrong. Give scores of 1 and 0.")
            else:
                scores = tuple(float(index in right) for index in range(len(row.responses)))
                yield replace(row, kind="list", scores=scores, p_first=None, ranks=None)

    def sample_losses(self, samples: Sequence[EncodedRow]) -> tuple[Tensor, Tensor]:
        examples = [sample.example for sample in samples]
        ref_logps = self.ref_logps(examples)
        rewards = self.settings.beta * (self.logps(examples) - ref_logps)
        groups = zip(rewards.split([len(sample.row.responses) for sample in samples]), samples, strict=True)
        weight = self.settings.variance_weight
        losses = [group_loss(group, group.new_tensor(sample.row.scores).bool(), weight) for group, sample in groups]
        return torch.stack(losses), rewards


class Gepo(OfflineSettings):
    """Prefer a group of right responses to a group of wrong ones, and treat the right ones alike."""

    algorithm_class: ClassVar[Any] = GroupEquivalence
    uses_reference: ClassVar[bool] = True

    beta: float = Field(0.1, gt=0, description="The KL weight: higher keeps the policy nearer its start.")
    variance_weight: float = Field(1.0, ge=0, description="The weight of the variance among the right responses.")
