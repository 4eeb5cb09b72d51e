"""The algorithms of `align`. Each is known by its settings class, which names the code that trains it."""

from rewardkit.alignment.offline import settings as offline
from rewardkit.alignment.online.settings import grpo, pairwise, ppo
from rewardkit.alignment.online.settings.distill import DistillSettings
from rewardkit.alignment.settings import PolicySettings
from rewardkit.core.loading.registry import Registry, subclass_of

ALGORITHMS = Registry[type[PolicySettings]](
    "algorithm",
    "rewardkit.algorithms",
    {
        "sft": offline.SftSettings,
        "dpo": offline.DpoSettings,
        "rpo": offline.RpoSettings,
        "ipo": offline.IpoSettings,
        "cdpo": offline.CdpoSettings,
        "rdpo": offline.RdpoSettings,
        "hinge": offline.HingeSettings,
        "simpo": offline.SimpoSettings,
        "orpo": offline.OrpoSettings,
        "apo": offline.ApoSettings,
        "mm-dpo": offline.MmDpoSettings,
        "copg": offline.CopgSettings,
        "kto": offline.KtoSettings,
        "pro": offline.ProSettings,
        "a-lol": offline.ALolSettings,
        "ppo": ppo.PpoSettings,
        "p3o": ppo.P3oSettings,
        "grpo": grpo.GrpoSettings,
        "dr-grpo": grpo.DrGrpoSettings,
        "dapo": grpo.DapoSettings,
        "lite-ppo": grpo.LitePpoSettings,
        "rloo": grpo.RlooSettings,
        "online-dpo": pairwise.OnlineDpoSettings,
        "trpa": pairwise.TrpaSettings,
        "iterative-dpo": pairwise.IterativeDpoSettings,
        "iterative-rpo": pairwise.IterativeRpoSettings,
        "spin": pairwise.SpinSettings,
        "rejection-sampling": pairwise.RejectionSamplingSettings,
        "nash-md": pairwise.NashMdSettings,
        "cgpo": pairwise.CgpoSettings,
        "distill": DistillSettings,
    },
    subclass_of(PolicySettings),
    "a subclass of one of the settings classes in rewardkit.extend",
)
