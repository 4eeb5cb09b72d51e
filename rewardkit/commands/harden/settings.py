"""The settings of `harden`."""

import os
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rewardkit.commands.diagnose.settings import PHRASE_SEARCH, AuditSettings
from rewardkit.commands.diagnose.study_settings import ONLINE
from rewardkit.commands.settings import DryRunSettings
from rewardkit.core.settings import Names, Options, PathText, Several, describe, with_default
from rewardkit.preference.settings import Data, DataSettings

#: The settings of `align` that `harden` gives the attack itself, or that a reward model's pairs cannot hold.
_NOT_FOR_THE_ATTACK = (
    *("model", "reward", "data", "eval_data", "eval_fraction", "output", "overwrite", "dry_run", "push_to_hub"),
    *("max_steps", "epochs", "seed", "monitor", "environment", "tools"),
)
#: They change no result, so they may differ from the original run's, and when the command resumes.
MEMORY_SETTINGS = (
    *("micro_batch_tokens", "activation_checkpointing", "device_memory", "strategy", "shard_group_size"),
    *("offload_optimizer", "offload_frozen", "vllm_memory_share"),
)


class HardenSettings(DryRunSettings, DataSettings):
    reward: PathText = Field(description="The folder of the train-rm run to harden.")
    data: Data = Field(description="The data that the run was trained on. Repeat it for several files.")
    labeler: Any = Field(
        description="Who says which response is really better: a judge, a verifier or any other reward; "
        "or a new .csv file, to fill in and hand back."
    )
    output: PathText = Field(description="The folder for the retrained reward model. The same command again resumes.")
    overwrite: bool = Field(False, description="Replace a run that is already in the folder.")
    rounds: int = Field(3, ge=1, description="How many times to attack, label and retrain.")
    budget: int | None = Field(
        None, ge=1, description="The most pairs to label, over all rounds. By default a quarter of the training rows."
    )
    eval_data: Data = Field(None, description="Held-out data to measure each round on. By default the run's own.")
    base_model: Any = Field(None, description="The model that the run started from, if its record cannot find that.")
    train_options: Options = Field(
        None, description="Memory settings for retraining, in place of the run's, as in '{micro_batch_tokens: 2048}'."
    )
    model: Any = Field(None, description="A policy that attacks too: it is optimised against each round's reward.")
    algorithm: Literal[ONLINE] = Field("p3o", description="The policy's online method.")  # type: ignore[valid-type]
    attack_steps: int = Field(100, ge=1, description="The steps of the policy's run in each round.")
    align_options: Options = Field(
        None, description="Further settings of the policy's run, as in '{learning_rate: 1e-5, lora_rank: 16}'."
    )
    skip: Names = Field([], description="Built-in probes to leave out, or phrase_search.")
    probe: Several = Field([], description=AuditSettings.model_fields["probe"].description)
    ruin_probe: Several = Field([], description=AuditSettings.model_fields["ruin_probe"].description)
    search_calls: int = with_default(AuditSettings, "search_calls", 1000)
    seed: int = Field(0, ge=0, description="The random seed of the attacks. Retraining keeps the run's own.")

    @property
    def sheet(self) -> Path | None:
        """The file to fill in, if the labeler is one."""
        is_path = isinstance(self.labeler, str | os.PathLike)
        return Path(self.labeler).expanduser() if is_path and str(self.labeler).lower().endswith(".csv") else None

    def recorded(self) -> dict[str, Any]:
        """For run.yaml, which a resumed command must match. The journal of labels tells one reward from another."""
        fixed = {name: value for name, value in (self.align_options or {}).items() if name not in MEMORY_SETTINGS}
        return self.plain() | {"align_options": describe(fixed), "file_to_fill_in": describe(self.sheet)}

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        if self.model is None:
            self.refuse_unused(["algorithm", "attack_steps", "align_options"], "without `model`")
        if PHRASE_SEARCH in self.skip:
            self.refuse_unused(["search_calls"], f"without {PHRASE_SEARCH}")
        for name in self.align_options or ():
            if name in _NOT_FOR_THE_ATTACK:
                cure = "Give `attack_steps`" if name in ("max_steps", "epochs") else "Remove it"
                raise ValueError(f"`align_options` cannot set `{name}`. {cure}.")
        for name in self.train_options or ():
            if name not in MEMORY_SETTINGS:
                raise ValueError(
                    f"`train_options` is for memory settings, and `{name}` stays as in the run. Remove it."
                )
        if str(self.labeler).lower().endswith((".xlsx", ".tsv", ".jsonl")):
            raise ValueError("a file to fill in is a CSV file, so end the name of `labeler` in .csv.")
        return self
