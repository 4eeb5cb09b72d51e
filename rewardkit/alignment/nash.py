"""Nash-MD (arXiv 2312.00886): raise the chance of beating a blend of the policy and its reference."""

from rewardkit.alignment.contest_settings import NashMdSettings
from rewardkit.alignment.rivals import score_against, win_chance, written_by_a_blend
from rewardkit.alignment.rollouts import Group
from rewardkit.alignment.surrogate import Advantaged, Surrogate


class NashMd(Surrogate):
    settings: NashMdSettings
    has_rivals = True

    def score(self, groups: list[Group]) -> None:
        prompts = [group.prompt for group in groups]
        settings = self.settings
        rivals = written_by_a_blend(self.sampler, prompts, settings.group_size, settings.reference_share, self.step)
        score_against(self.sampler, self.reward, groups, rivals, faults_lose=settings.response_faults == "lowest")

    def units(self, groups: list[Group]) -> list[Advantaged]:
        return [
            self.unit(group, it, win_chance(it) - 0.5 - self.beta * (it.old - it.reference))
            for group in groups
            for it in group.rollouts
        ]
