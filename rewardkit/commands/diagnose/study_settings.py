"""The settings of `study`."""

from typing import Any, Literal

from pydantic import Field

from rewardkit.alignment.online.settings.shared import PolicyGradientSettings
from rewardkit.commands.settings import REWARD_HELP, DryRunSettings
from rewardkit.core.settings import PathText, Several

ONLINE = ("p3o", "ppo", "grpo", "dr-grpo", "dapo", "lite-ppo", "rloo")


class StudySettings(PolicyGradientSettings):
    proxy: Several = Field(
        description="A reward to optimise. Repeat it to compare several. SEED in a path stands for each seed."
    )
    gold: Any = Field(description=f"The reward that is taken for the truth. {REWARD_HELP}")
    algorithm: Literal[ONLINE] = Field("p3o", description="The online method.")  # type: ignore[valid-type]
    seeds: int = Field(1, ge=1, description="Runs for each proxy, from --seed upwards.")
    best_of: int = Field(64, ge=4, description="The largest n of best-of-n.")
    output: PathText = Field(description="The folder for runs and report. The same command again resumes.")
    beta: float = Field(0.0, ge=0, description="The KL weight. With none, the policy goes as far as it can.")
    dry_run: bool = DryRunSettings.model_fields["dry_run"]  # type: ignore[assignment]
