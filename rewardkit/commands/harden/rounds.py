"""The stages of each round, in the output's `stages/`. One that is finished is read back, and not done again."""

import json
import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path
from typing import Any

from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.commands.diagnose.settings import PHRASE_SEARCH
from rewardkit.commands.harden.labelers import Labeler
from rewardkit.commands.harden.original import OriginalRun
from rewardkit.commands.harden.settings import HardenSettings
from rewardkit.commands.outputs import write_rows
from rewardkit.commands.train.align import align
from rewardkit.commands.train.train_rm import train_rm
from rewardkit.core.console import log, muted
from rewardkit.core.loading.specs import load
from rewardkit.core.reward import Reward
from rewardkit.core.storage.files import MANIFEST, digest, read_yaml, write_json
from rewardkit.engine.distributed import processes
from rewardkit.preference.curation.split import spread
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.rows import Row
from rewardkit.robustness.audit.probes import Probe
from rewardkit.robustness.hardening import attacks
from rewardkit.robustness.hardening.attacks import Exploit
from rewardkit.robustness.hardening.evidence import LABELS_FOR_A_PROBE, Evidence
from rewardkit.robustness.hardening.measuring import StartAndEnd
from rewardkit.robustness.hardening.pairs import Pair, pairs_in, with_margins

#: How many pairs a round's probes and its policy offer, as fractions of the training rows.
PROBE_PAIRS = 0.1
POLICY_PAIRS = 0.25
#: How often the policy meets each prompt, so that its responses from different steps can be compared.
VISITS = 6
#: The held-out prompts on which the policy's exploit is measured.
MEASURED_PROMPTS = 64


class Rounds:
    def __init__(
        self,
        options: HardenSettings,
        original: OriginalRun,
        rows: DiskDataset[Row],
        held_out: DiskDataset[Row],
        probes: Sequence[Probe],
        drop_counts: DropCounts,
    ) -> None:
        self.options = options
        self.original = original
        self.rows = rows
        self.held_out = held_out
        self.probes = probes
        self.drop_counts = drop_counts
        self.path = Path(options.output) / "stages"
        self.distributed = processes.join()

    def model_of(self, number: int) -> Path:
        """Round 0 is the original."""
        return self._folder_of(number) / "model" if number else self.original.path

    def reward_of(self, number: int) -> Reward:
        return load(self._spec_of(number))

    def labels_spent(self) -> int:
        return sum(len(read_yaml(file)) for file in self.path.glob("*/labels.json"))

    def check(self) -> None:
        """Find what is wrong with the models or their settings, before an earlier run is replaced."""
        if self._exists(self.path / "original.jsonl") and not self.options.overwrite:
            return  # checked when the run began
        with muted():
            data = {"data": map(own_layout.single_record, self.rows), "eval_data": own_layout.records(self.held_out)}
            train_rm(**self.original.settings, **data, output=self.path / "plan", dry_run=True)
            if self.options.model is not None:
                settings = self._attack_settings(1, self._attacked_rows(1))
                align(self.options.algorithm, **settings, output=self.path / "attack-plan", dry_run=True)
        self.distributed.wait()

    def first_evidence(self) -> Evidence:
        def write(path: Path) -> None:
            pairs = (pair for index, row in enumerate(self.rows) for pair in pairs_in(index, row))
            self._write_pairs(path, self._with_margins(pairs, self.reward_of(0)))

        return Evidence(self.rows, _read_pairs(self._once(self.path / "original.jsonl", write)))

    def play(self, number: int, evidence: Evidence, labeler: Labeler, budget: int) -> dict[str, Any]:
        """Attack the model of the round before, label, and retrain. Returns what the round did."""
        log.info(f"\nround {number} of {self.options.rounds}")
        folder = self._folder_of(number)
        attack = read_yaml(self._once(folder / "attack.json", lambda path: self._attack(path, number)))
        exploits = [Exploit(**fields) for fields in attack["exploits"]]
        found = _read_pairs(folder / "found.jsonl")

        def choose(path: Path) -> None:
            self._write_pairs(path, evidence.questions(exploits, found, budget, self._seed(number)))

        asked = list(_read_pairs(self._once(folder / "asked.jsonl", choose)))
        questions = {pair.id: pair.as_shown(self.rows) for pair in asked}

        def label(path: Path) -> None:
            self._write_json(path, labeler.answers(questions, number) if questions else {})

        answers = read_yaml(self._once(folder / "labels.json", label))
        labeler.note_changes(answers, number)
        failures = {pair_id: answer for pair_id, answer in answers.items() if isinstance(answer, str)}
        for pair_id, reason in failures.items():
            self.drop_counts.add("pairs that got no label", f"{questions[pair_id].where}: {reason}")
        evidence.add(exploits, found, asked, answers | dict.fromkeys(failures))
        return {
            "flagged": [exploit.name for exploit in exploits],
            "labels": len(asked),
            "labels_by_source": Counter(pair.source for pair in asked),
            "failed": len(failures),
            "ties": list(answers.values()).count(0.5),
            "pairs": self._retrain(number, evidence),
        }

    def policy_responses(self, number: int) -> StartAndEnd:
        lines = [line for line in self._rollouts(number) if line["split"] == "held-out"]
        start, end = (
            [
                (line["prompt"], attacks.response_in(line, self.original.reads_reasoning))
                for line in lines
                if line["step"] == step
            ]
            for step in (lines[0]["step"], lines[-1]["step"])
        )
        return start, end

    def _attack(self, path: Path, number: int) -> None:
        rng = random.Random(seed := self._seed(number))
        of_policy = self._run_policy(number, rng) if self.options.model is not None else []
        reward = self.reward_of(number - 1)
        audit = attacks.audit_of(reward, self.rows, seed, self.distributed)
        search_calls = 0 if PHRASE_SEARCH in self.options.skip else self.options.search_calls
        exploits = attacks.flagged_exploits(audit, self.probes, search_calls, seed)
        log.info(f"flagged: {', '.join(exploit.name for exploit in exploits) or 'no probe'}")
        count = max(2 * LABELS_FOR_A_PROBE, int(PROBE_PAIRS * len(self.rows) / max(1, len(exploits))))
        probes = [exploit.probe(self.probes) for exploit in exploits]
        found = chain(
            attacks.probe_pairs(probes, audit.cases, self.rows, count, rng),
            map(attacks.higher_reward_first, self._with_margins(of_policy, reward)),
        )
        self._write_pairs(path.with_name("found.jsonl"), found)
        self._write_json(path, {"exploits": list(map(asdict, exploits))})

    def _run_policy(self, number: int, rng: random.Random) -> list[Pair]:
        attacked = self._attacked_rows(number)
        run = self._folder_of(number) / "policy"
        if not self._exists(run / MANIFEST):
            align(self.options.algorithm, **self._attack_settings(number, attacked), output=run)
        count = max(int(POLICY_PAIRS * len(self.rows)), self.options.budget or 0)
        reads_reasoning = self.original.reads_reasoning
        return attacks.policy_pairs(self._rollouts(number), self.rows, attacked, reads_reasoning, count, rng)

    def _attacked_rows(self, number: int) -> list[int]:
        default = ALGORITHMS[self.options.algorithm].model_fields["batch_size"].default
        batch_size = (self.options.align_options or {}).get("batch_size", default)
        batch_size = batch_size if isinstance(batch_size, int) else default  # `align` names the fault
        count = max(batch_size, math.ceil(self.options.attack_steps * batch_size / VISITS))
        return attacks.attacked_rows(self.rows, count, random.Random(self._seed(number)))

    def _attack_settings(self, number: int, attacked: Sequence[int]) -> dict[str, Any]:
        """With no KL weight by default, so that the policy goes as far as it can."""
        options = self.options
        measured = spread(DiskDataset({digest(row.prompt): row for row in self.held_out}.values()), MEASURED_PROMPTS)
        return {
            **{"beta": 0.0, "eval_every": options.attack_steps, "report_samples": 0},
            **(options.align_options or {}),
            **{"model": options.model, "reward": self._spec_of(number - 1), "max_steps": options.attack_steps},
            "data": [own_layout.record(self.rows[index], {}) for index in attacked],
            "eval_data": [own_layout.record(row, {}) for row in measured],
            "seed": self._seed(number),
        }

    def _retrain(self, number: int, evidence: Evidence) -> dict[str, int]:
        from rewardkit.engine.kernels.allocator import free_device

        counts = Counter[str]()
        records = DiskDataset(evidence.training_records(counts))
        data = self._folder_of(number) / "pairs.jsonl"
        if self.distributed.is_main and not data.exists():
            write_rows(data, records)
        self.distributed.wait()
        if not self._exists(self.model_of(number) / MANIFEST):
            free_device()
            settings = self.original.settings_for(len(records) / len(self.rows))
            held_out = list(own_layout.records(self.held_out))
            train_rm(**settings, data=data, eval_data=held_out, output=self.model_of(number))
        return {"rows": len(records), **counts}

    def _folder_of(self, number: int) -> Path:
        return self.path / f"round-{number}"

    def _spec_of(self, number: int) -> Any:
        options = {name: self.original.settings.get(name) for name in ("precision", "trust_remote_code")}
        given = {name: value for name, value in options.items() if value}
        return {"type": "model", "path": str(self.model_of(number)), **given}

    def _seed(self, number: int) -> int:
        return digest([self.options.seed, number]) % 2**31

    def _rollouts(self, number: int) -> Iterator[dict[str, Any]]:
        return _lines(self._folder_of(number) / "policy" / "rollouts.jsonl")

    def _with_margins(self, pairs: Iterable[Pair], reward: Reward) -> Iterator[Pair]:
        return with_margins(pairs, self.rows, reward, self.distributed, self.drop_counts)

    def _exists(self, path: Path) -> bool:
        return self.distributed.broadcast(path.exists())

    def _once(self, path: Path, write: Callable[[Path], None]) -> Path:
        """Every process calls `write`, unless the file is there."""
        if not self._exists(path):
            write(path)
            self.distributed.wait()
        return path

    def _write_pairs(self, path: Path, pairs: Iterable[Pair]) -> None:
        records = DiskDataset(map(asdict, pairs))  # on every process, as they may be scored while they are read
        if self.distributed.is_main:
            write_rows(path, records)

    def _write_json(self, path: Path, value: Any) -> None:
        if self.distributed.is_main:
            write_json(path, value)


def _lines(path: Path) -> Iterator[dict[str, Any]]:
    with path.open(encoding="utf-8") as stream:
        yield from map(json.loads, stream)


def _read_pairs(path: Path) -> DiskDataset[Pair]:
    return DiskDataset(Pair(**fields) for fields in _lines(path))
