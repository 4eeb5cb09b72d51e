"""The methods of `align`: each one's settings, and what trains it. That is only named, as `--help` needs no torch."""

from typing import NamedTuple

from rewardkit.alignment import contest_settings as contest
from rewardkit.alignment import group_settings as group
from rewardkit.alignment import offline_settings as offline
from rewardkit.alignment import settings as base


class AlgorithmEntry(NamedTuple):
    settings: type[base.PolicySettings]
    #: A method's class, or an objective on pairs, as module:name within this package.
    trainer: str


ALGORITHMS = {
    "sft": AlgorithmEntry(base.SftSettings, "offline:Imitation"),
    "dpo": AlgorithmEntry(base.DpoSettings, "offline_objectives:dpo"),
    "rpo": AlgorithmEntry(base.RpoSettings, "offline_objectives:rpo"),
    "ipo": AlgorithmEntry(offline.IpoSettings, "offline_objectives:ipo"),
    "cdpo": AlgorithmEntry(offline.CdpoSettings, "offline_objectives:cdpo"),
    "rdpo": AlgorithmEntry(offline.RdpoSettings, "offline_objectives:rdpo"),
    "hinge": AlgorithmEntry(offline.HingeSettings, "offline_objectives:hinge"),
    "simpo": AlgorithmEntry(offline.SimpoSettings, "offline_objectives:simpo"),
    "apo": AlgorithmEntry(offline.ApoSettings, "offline_objectives:apo"),
    "mm-dpo": AlgorithmEntry(offline.MmDpoSettings, "offline_objectives:mm_dpo"),
    "copg": AlgorithmEntry(offline.CopgSettings, "offline_objectives:copg"),
    "kto": AlgorithmEntry(offline.KtoSettings, "unpaired:Kto"),
    "pro": AlgorithmEntry(offline.ProSettings, "unpaired:Pro"),
    "a-lol": AlgorithmEntry(offline.ALolSettings, "unpaired:ALol"),
    "ppo": AlgorithmEntry(base.PpoSettings, "ppo:Ppo"),
    "p3o": AlgorithmEntry(base.P3oSettings, "p3o:P3o"),
    "grpo": AlgorithmEntry(group.GrpoSettings, "groups:Grpo"),
    "dr-grpo": AlgorithmEntry(group.DrGrpoSettings, "groups:Grpo"),
    "dapo": AlgorithmEntry(group.DapoSettings, "groups:Grpo"),
    "lite-ppo": AlgorithmEntry(group.LitePpoSettings, "groups:Grpo"),
    "rloo": AlgorithmEntry(group.RlooSettings, "groups:Grpo"),
    "online-dpo": AlgorithmEntry(contest.OnlineDpoSettings, "online_pairs:OnlineDpo"),
    "trpa": AlgorithmEntry(contest.TrpaSettings, "online_pairs:Trpa"),
    "iterative-dpo": AlgorithmEntry(contest.IterativeDpoSettings, "online_pairs:OnlineDpo"),
    "iterative-rpo": AlgorithmEntry(contest.IterativeRpoSettings, "online_pairs:OnlineDpo"),
    "spin": AlgorithmEntry(contest.SpinSettings, "online_pairs:Spin"),
    "rejection-sampling": AlgorithmEntry(contest.RejectionSamplingSettings, "best_responses:RejectionSampling"),
    "nash-md": AlgorithmEntry(contest.NashMdSettings, "nash:NashMd"),
    "cgpo": AlgorithmEntry(contest.CgpoSettings, "constrained:Cgpo"),
}
