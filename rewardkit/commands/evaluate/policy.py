"""`rewardkit eval --model`: sampling, searching and verifying. The reward that guides sees nothing but prompts."""

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from rewardkit.commands.evaluate import token_curves
from rewardkit.commands.evaluate.settings import STEP_SETTINGS, EvalSettings, SamplingSettings
from rewardkit.commands.evaluate.token_curves import Attempt, Attempts
from rewardkit.commands.generate.generate import generate
from rewardkit.commands.generate.sampling_defaults import Stage
from rewardkit.commands.journal import Journal, journal_of, reward_identity
from rewardkit.commands.outputs import SCORES, evaluation_folder, read_rows
from rewardkit.commands.results import Result
from rewardkit.commands.saved_work import may_be_an_outage
from rewardkit.commands.seen_prompts import run_of, seen_in
from rewardkit.core.console import collected_warnings, log, muted
from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import reward_builder
from rewardkit.core.reward import passes, score_groups
from rewardkit.core.settings import describe
from rewardkit.core.storage import ownership
from rewardkit.core.storage.files import digest, read_yaml, write_json
from rewardkit.core.version import __version__
from rewardkit.engine.artifacts.model_folder import model_fingerprints
from rewardkit.engine.distributed import processes
from rewardkit.engine.templates.options import KWARGS
from rewardkit.generation.settings import FREE_ON_RESUME, GeneratorSettings
from rewardkit.generation.vllm.sharing import sharing_device
from rewardkit.preference.curation import split
from rewardkit.preference.layouts.sampled import TOKENS
from rewardkit.preference.reader import Reader
from rewardkit.preference.readers.sources import parts_of
from rewardkit.preference.rows import Row
from rewardkit.verifiers.math.voting import final_answer
from rewardkit.verifiers.references import reference_of

FORMAT_VERSION = 1
NUMBER = "row_number"
#: The columns that a chat template reads. Any other might give the answer away, so the guide gets none.
PROMPT_COLUMNS = ("tools", KWARGS)
_MAY_CHANGE = FREE_ON_RESUME | {"output", "overwrite", "dry_run", "batch_size"}


def evaluate_policy(settings: EvalSettings) -> Result:
    folder = settings.output and evaluation_folder(settings.output, parts_of(settings.data), settings.overwrite)
    # It exists only beside a finished evaluation in which something failed, and lets the same command try that again.
    fixed = {name: value for name, value in settings.plain().items() if name not in _MAY_CHANGE}
    retry = folder and Journal(folder / SCORES, fixed, "", settings.overwrite, writes=True)
    with collected_warnings() as warnings, tempfile.TemporaryDirectory() as scratch:
        job = _Job(settings, folder or None, scratch)
        budgets = sorted(set(settings.budgets))
        searched = [] if settings.search == "none" else budgets
        with muted():
            # Every stage is checked before any is paid for. MCTS's own budget is not yet known.
            stages = {f"search {budget}": job.search_options(budget, None) for budget in searched}
            check = partial(job.generate, job.scratch / "dry.jsonl", settings.reward, dry_run=True)
            checks = {
                name: check(**stage) for name, stage in {"samples": {"group_size": budgets[-1]}, **stages}.items()
            }
        if settings.dry_run:
            planned = {"dry_run": True, "stages": {name: result.summary for name, result in checks.items()}}
            return Result(planned, [(name.capitalize(), str(result)) for name, result in checks.items()])
        job.load()
        greedy = job.attempts("greedy", is_guided=False, temperature=0, top_p=None, top_k=None)
        pool = job.attempts("samples", group_size=budgets[-1])
        length = fmean(attempt.tokens for attempts in pool for attempt in attempts)
        searches = {n: job.attempts(f"search {n}", **job.search_options(n, length)) for n in searched}
        # A search may spend more than was meant, and is compared at what it did spend.
        spent = max(map(token_curves.mean_tokens, searches.values()), default=0)
        while (lacking := spent - token_curves.mean_tokens(pool)) > 0:
            seed = settings.seed + len(pool[0])
            more = job.attempts("more samples", group_size=math.ceil(lacking / length), seed=seed)
            pool = [first + second for first, second in zip(pool, more, strict=True)]
        figures, items = token_curves.measure(job.rows, greedy, pool, searches, budgets)
    summary = {
        "format_version": FORMAT_VERSION,
        "command": "eval --model",
        "model": str(describe(settings.model)),
        "reward": processes.described(job.guide, job.distributed) | ({"name": settings.name} if settings.name else {}),
        "verifier": processes.described(job.verifier, job.distributed),
        "rows": len(job.rows),
        **figures,
        "sampling": settings.model_dump(include={"search", *STEP_SETTINGS, "temperature", "top_p", "top_k", "seed"}),
        "notes": job.drop_counts.plain(),
        "warnings": warnings,
        "rewardkit": __version__,
    }
    job.distributed.wait()
    if folder and retry and job.distributed.is_main:
        token_curves.write(folder, summary, items)
        if job.had_outage:
            retry.add([])
            retry.outlive_output()
            log.warning("if the failures were an outage, give the command again, without --overwrite, to retry them")
        else:
            retry.remove()
            ownership.remove(job.files)
    job.distributed.wait()
    return Result(summary, token_curves.summary_rows(summary), folder or None, lambda: items)


class _Job:
    """Each stage is a `generate` into a file whose name stands for all that it depends on, so a job can resume."""

    def __init__(self, settings: EvalSettings, folder: Path | None, scratch: str) -> None:
        self.settings = settings
        self.distributed = processes.join()
        self.scratch = Path(self.distributed.broadcast(scratch))
        self.folder = folder if folder and isinstance(settings.model, str | os.PathLike) else self.scratch
        self.files: list[Path] = []
        self.had_outage = False
        self.builders = [reward_builder(settings.reward), reward_builder(settings.verifier)]
        reader = Reader(settings, _needs_no_prefix, only_prompts=True)
        self.drop_counts = reader.drop_counts
        seen = seen_in([settings.model, *(run_of(Path(model.name)) for model in self.builders[0].models if model.name)])
        rows = seen.unseen(reader.read_to_disk(settings.data, for_testing=True), self.drop_counts, or_all=True)
        self.rows = list(split.limit_eval_rows(rows, settings.max_eval_rows))
        self.prompts = [
            {"prompt": row.prompt, NUMBER: n, **{name: row.meta[name] for name in PROMPT_COLUMNS if name in row.meta}}
            for n, row in enumerate(self.rows)
        ]

    def load(self) -> None:
        with sharing_device(not self.settings.base_url):
            self.guide, self.verifier = (builder() for builder in self.builders)
        for reward in (self.guide, self.verifier):
            if reward.relative:
                raise InputError(f"{reward.name} only compares responses. Use a reward that scores each one.")
        model = describe(self.settings.model)
        guide = reward_identity(self.guide, self.builders[0])
        self.identity = [model, model_fingerprints({"model": model}), guide, self.prompts]

    def search_options(self, budget: int, length: float | None) -> dict[str, Any]:
        """For a search that samples about as much as `budget` responses of `length` tokens."""
        settings = self.settings
        branches = min(settings.branches, budget)
        options = settings.model_dump(include={"search", *STEP_SETTINGS}) | {"branches": branches}
        if settings.search == "beam":
            return options | {"group_size": budget // branches}
        tokens = length and math.ceil(budget * length)
        return options | {"token_budget": tokens, "simulations": tokens}

    def generate(self, path: Path, reward: Any, **options: Any) -> Result:
        given = {name: value for name, value in (self._sampling | options).items() if value is not None}
        stage = Stage(counts_tokens=True)
        return generate(model=self.settings.model, data=self.prompts, output=path, reward=reward, _stage=stage, **given)

    @property
    def _sampling(self) -> dict[str, Any]:
        names = {*SamplingSettings.model_fields, *GeneratorSettings.model_fields, "skip_bad_rows"}
        return self.settings.model_dump(include=names, exclude_unset=True)

    def attempts(self, name: str, is_guided: bool = True, **options: Any) -> Attempts:
        """Each row's verified responses. One that could not be sampled or verified is wrong, and is counted."""
        sampling = {name: value for name, value in self._sampling.items() if name not in _MAY_CHANGE}
        key = self.distributed.broadcast(digest([self.identity, sampling, options]))
        path = self.folder / f"samples-{key:016x}.jsonl"
        notes_file = path.with_suffix(".notes.json")  # so that a resumed job still reports what went wrong
        self.files += [path, notes_file]
        if self.distributed.broadcast(self.settings.overwrite or not path.exists() or journal_of(path).exists()):
            log.info(f"sampling: {name}")
            result = self.generate(
                path, self.guide if is_guided else None, overwrite=self.settings.overwrite, **options
            )
            if self.distributed.is_main:
                write_json(notes_file, result.notes)
        notes = read_yaml(notes_file) if self.distributed.is_main and notes_file.exists() else {}
        for reason, note in self.distributed.broadcast(notes).items():
            self.drop_counts.counts[f"{name}: {reason}"] += note["count"]
        self.had_outage |= journal_of(path).exists()
        records = {record[NUMBER]: record for record in read_rows(path)}
        count = 1 if "search" in options else options.get("group_size", 1)  # a search answers with its best
        groups = self._verified(name, [records.get(n, {}) for n in range(len(self.rows))], count)
        # What a failed one sampled is not known, and it must not look cheap.
        failed = Attempt(round(fmean([attempt.tokens for group in groups for attempt in group] or [0])))
        return [group + [failed] * (count - len(group)) for group in groups]

    def _verified(self, name: str, records: Sequence[dict[str, Any]], count: int) -> Attempts:
        samples = [
            [replace(row.sample(response), finished=True) for response in record.get("responses", ())[:count]]
            for row, record in zip(self.rows, records, strict=True)
        ]
        verdicts = self.distributed.map(partial(score_groups, self.verifier), samples)
        given = [verdict for group in verdicts for verdict in group]
        if given and all(verdict.value is None and not verdict.response_fault for verdict in given):
            raise ScoringError(f"the verifier failed on every response: {given[0].reason}")
        self.had_outage |= any(map(may_be_an_outage, given))
        groups: Attempts = []
        for row, record, group, scores in zip(self.rows, records, samples, verdicts, strict=True):
            groups.append([])
            for n, (sample, verdict) in enumerate(zip(group, scores, strict=True)):
                tokens = record.get("search_tokens") or record[TOKENS][n] or 0
                if not record["finished"][n]:
                    self.drop_counts.add(f"{name}: truncated, and counted as wrong", row.where)
                    groups[-1].append(Attempt(tokens, sample.response))
                    continue
                if verdict.value is None:
                    self.drop_counts.add(
                        f"{name}: not verified, and counted as wrong", f"{row.where}: {verdict.reason}"
                    )
                is_right = verdict.value is not None and passes(self.verifier, verdict.value)
                score = record["scores"][n] if "scores" in record else None
                # With no reference, as for code, a vote would go by whatever numbers a response mentions.
                answer = None if reference_of(sample) is None else final_answer(sample.answer)
                groups[-1].append(Attempt(tokens, sample.response, is_right, score, answer))
        return groups


def _needs_no_prefix(row: Row) -> str | None:
    return "a search cannot go on from its `response_prefix`" if row.response_prefix else None
