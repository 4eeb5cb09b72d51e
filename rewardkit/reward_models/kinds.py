"""The kinds that `train-rm` trains. Each is known by its settings class, which names its trainer."""

from rewardkit.core.loading.registry import Registry, subclass_of
from rewardkit.core.settings import Variants
from rewardkit.reward_models.critique.settings import CritiqueSettings
from rewardkit.reward_models.mixture.settings import MixtureSettings
from rewardkit.reward_models.process.settings import ProcessSettings, ValueSettings
from rewardkit.reward_models.regression.settings import RegressionSettings
from rewardkit.reward_models.settings import BradleyTerrySettings, RewardModelSettings

_BUILT_IN: dict[str, type[RewardModelSettings]] = {
    "bradley-terry": BradleyTerrySettings,
    "regression": RegressionSettings,
    "mixture": MixtureSettings,
    "critique": CritiqueSettings,
    "process": ProcessSettings,
    "value": ValueSettings,
}
_REGISTRY = Registry[type[RewardModelSettings]](
    "kind of reward model",
    "rewardkit.reward_model_kinds",
    _BUILT_IN,
    lambda entry: subclass_of(RewardModelSettings)(entry) and hasattr(entry, "trainer"),
    "a subclass of rewardkit.extend.RewardModelSettings that names its `trainer`",
)
KINDS = Variants("kind", _BUILT_IN, _REGISTRY.resolve)
