"""The runs that make up each kind of ensemble. Each is an ordinary run, inside the ensemble's folder."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from rewardkit.commands.outputs import write_rows
from rewardkit.commands.results import Run
from rewardkit.commands.train.training import run_training
from rewardkit.core.console import log
from rewardkit.core.errors import ScoringError
from rewardkit.core.loading.specs import load
from rewardkit.core.reward import Reward, win_probability
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import MANIFEST, read_yaml
from rewardkit.engine.artifacts import staging
from rewardkit.engine.distributed import processes
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.rows import Row
from rewardkit.preference.settings import DataSettings
from rewardkit.reward_models.settings import BrmeSettings, RewardModelSettings

ADAPTER_RANK = 16
PROBE: dict[str, Any] = {
    "freeze_backbone": True,
    "learning_rate": 1e-3,
    "lora_rank": None,
    "lora_alpha": None,
    "load_in_4bit": False,
}
PROBE |= {"lora_targets": [], "lora_dropout": 0.0, "bootstrap": False}
_ENSEMBLE_SETTINGS = {
    "members",
    "ensemble",
    "combine",
    "backbone",
    "center_members",
    "output",
    "overwrite",
    "push_to_hub",
}
_DATA_SETTINGS = {
    *DataSettings.model_fields,
    *("eval_data", "eval_fraction", "eval_every", "max_eval_rows", "early_stopping", "early_stopping_metric"),
}


class Stages:
    """A stage that is finished is not done again, and one that was stopped goes on."""

    def __init__(self, settings: RewardModelSettings, rows: DiskDataset[Row]) -> None:
        self.settings = settings
        self.rows = rows
        self.path = Path(settings.output)
        self.group = processes.join()
        self.given = {name: getattr(settings, name) for name in settings.model_fields_set - _ENSEMBLE_SETTINGS}
        if settings.ensemble == "adapters":
            self.given["lora_rank"] = settings.lora_rank or ADAPTER_RANK
        #: For loading what was trained.
        self.options = settings.model_dump(include={"precision", "trust_remote_code"}, exclude_unset=True)
        self.summaries: dict[str, dict[str, Any]] = {}

    def train(self, name: str, **changes: Any) -> Run:
        return self._run(name, type(self.settings), self.given | changes)

    def models(self, **changes: Any) -> list[Path]:
        seeds = range(self.settings.seed, self.settings.seed + self.settings.members)
        members = enumerate(zip(seeds, cycle(self.settings.member_models)), 1)
        return [
            self.train(f"members/{n}", **{"seed": seed, "model": model} | changes).output
            for n, (seed, model) in members
        ]

    def adapters(self) -> None:
        from rewardkit.robustness.ensembles.member_weights import save_backbone

        backbone = (self.path / "backbone").absolute()
        self._once(backbone, partial(save_backbone, self.settings))
        members = self.models(model=backbone, tokenizer=None, revision=None)
        for member in members if self.group.is_main else ():
            _keep_only_the_adapter(member)
        self.group.wait()

    def averaged(self) -> None:
        from rewardkit.robustness.ensembles.member_weights import save_average

        members = self.models(model=self.train("stages/probe", **PROBE).output, tokenizer=None, revision=None)
        self._once(self.path / "model", partial(save_average, members))

    def heads(self) -> None:
        first = self.train("stages/first").output
        targets = self.path / "stages" / "targets.jsonl"
        if not self.group.broadcast(targets.exists()):
            labelled = DiskDataset(self._labelled_by(load(first, **self.options)))
            self._once(targets, partial(write_rows, records=labelled))
        names = self.given.keys() & BrmeSettings.model_fields.keys() - _DATA_SETTINGS
        shared = {name: self.given[name] for name in names}
        changes = {"model": first, "tokenizer": None, "revision": None, "data": targets, "eval_fraction": 0}
        self._run("backbone", BrmeSettings, shared | changes | {"heads": self.settings.members})

    def _labelled_by(self, teacher: Reward) -> Iterator[dict[str, Any]]:
        all_scores = processes.scores_of(teacher, self.rows, len(self.rows), self.group)
        for row, scores in zip(self.rows, all_scores, strict=True):
            for better, worse, _ in row.comparisons():
                first = scores[better].value
                second = scores[worse].value
                if first is None or second is None:
                    raise ScoringError(f"{row.where}: {scores[better].reason or scores[worse].reason}. Remove the row.")
                sides = {"chosen": row.responses[better], "rejected": row.responses[worse]}
                yield own_layout.record(row, sides | {"p_chosen": win_probability(teacher, first - second)})

    def _once(self, path: Path, write: Callable[[Path], Any]) -> None:
        if self.group.is_main and not (path / MANIFEST if path.is_dir() else path).exists():
            write(path)
        self.group.wait()

    def _run(self, name: str, settings_class: type[RewardModelSettings], settings: dict[str, Any]) -> Run:
        parsed = settings_class.parse(settings | {"output": (output := self.path / name)}, "train-rm")
        if parsed.dry_run or not (output / MANIFEST).exists():
            log.info(f"\n{name}")
            run = run_training("train-rm", parsed)
        else:
            run = Run(read_yaml(output / "summary.json"), [], output)
        self.summaries[name] = {key: run.summary.get(key) for key in ("model", "steps", "data", "after", "warnings")}
        return run


def _keep_only_the_adapter(member: Path) -> None:
    adapter = [member / "adapter" / name for name in ("adapter_config.json", "adapter_model.safetensors")]
    staging.move({file: member / file.name for file in adapter if file.exists()}, ownership.Ledger(member, staging.RUN))
    merged = [member / "config.json", *member.glob("model*.safetensors*"), *member.glob("adapter/*")]
    ownership.remove(file for file in merged if staging.LOADED.fullmatch(file.name))
    staging.remove_empty_parents(adapter[0], member)
