"""`rewardkit data label-steps`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, Self, cast

from pydantic import Field, model_validator

from rewardkit.commands.data.step_rollouts import RolloutLabeller, Solution
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.generate.sampling_defaults import BASE_NEW_TOKENS, Stage, set_default_new_tokens
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.saved_work import Fields, SavedWork
from rewardkit.commands.settings import SAMPLED_TOKENS_HELP, CallingSettings, ConvertSettings
from rewardkit.core.console import log, progress
from rewardkit.core.errors import GenerationError, InputError, ScoringError, explaining_out_of_memory
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.reward import Reward
from rewardkit.core.steps import BLANK_LINE, checked_separator, steps_of
from rewardkit.engine.distributed import processes
from rewardkit.engine.settings import Precision
from rewardkit.engine.templates.settings import TEMPLATE_SETTINGS, TemplateSettings
from rewardkit.generation.settings import FREE_ON_RESUME, GeneratorSettings
from rewardkit.generation.vllm.sharing import sharing_device
from rewardkit.judges.calls.counting import CallCount
from rewardkit.judges.steps.judge import StepJudge
from rewardkit.judges.steps.labels import (
    FROM_CHANCES,
    USUAL_RATIO,
    Labelled,
    by_outcome_consistency,
    by_step_consistency,
)
from rewardkit.preference.disk_dataset import DiskDataset, chunks
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.sampled import TOKENS
from rewardkit.preference.reader import Reader, needs_responses
from rewardkit.preference.readers.formats import read_file
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.preference.settings import OF_READING
from rewardkit.reports.summaries import SummaryRows, tallied, usage

ROLLOUTS = 8
VERIFICATIONS = 5  # odd, as a tied vote gives no label
#: The reward is tried on this many solutions, and then on as many others. If none gets a label, the job stops.
TRIAL_SOLUTIONS = 16
_FREE = FREE_ON_RESUME | OF_READING | {"output", "overwrite", "batch_size", "dry_run"}
#: The notes that mark a label as lacking some of its evidence. A resumed job labels that solution again.
_INCOMPLETE = ("verifications not read", "rollouts not generated, and left out", "rollouts not verified, and left out")
_MODEL_SETTINGS = ("tokenizer", "max_length", "chat_template", "precision", "trust_remote_code", *TEMPLATE_SETTINGS)
_ROLLOUT_SETTINGS = (
    "model",
    "max_new_tokens",
    "temperature",
    "seed",
    *_MODEL_SETTINGS,
    *GeneratorSettings.model_fields,
)


def _as_in_generate(name: str) -> Any:
    return GenerateSettings.model_fields[name]


class LabelStepsSettings(CallingSettings, TemplateSettings, GeneratorSettings, ConvertSettings):
    reward: Any = Field(description="A spec of type step-judge or, for rollouts, a verifier such as math.")
    method: Literal["step-consistency", "outcome-consistency", "meta-critique", "soft", "hard", "progress", "ratio"] = (
        Field(
            "step-consistency",
            description="How steps are labelled. The first three ask a step judge. The others verify rollouts of a "
            "--model.",
        )
    )
    samples: int | None = Field(
        None,
        ge=1,
        description=f"The judge's verifications of each solution (by default its spec's, or {VERIFICATIONS}), or the"
        f" rollouts from each step (by default {ROLLOUTS}).",
    )
    separator: str | None = Field(None, description="The regular expression between steps. By default a blank line.")
    batch_size: int = Field(64, ge=1, description="Solutions that each process finishes before progress is saved.")
    overwrite: bool = _as_in_generate("overwrite")
    model: Any = Field(None, description="The folder or hub id of the model that writes the rollouts.")
    min_ratio: float = Field(
        USUAL_RATIO,
        gt=0,
        le=1,
        description="With --method ratio, a step is right if the pass rate after it is at least this fraction of "
        "the pass rate before it.",
    )
    max_new_tokens: int | None = Field(
        None, ge=1, description=f"{SAMPLED_TOKENS_HELP} A truncated rollout does not pass."
    )
    temperature: float = Field(1.0, gt=0, description="The sampling temperature of the rollouts.")
    seed: int = _as_in_generate("seed")
    tokenizer: Any = _as_in_generate("tokenizer")
    max_length: int | None = _as_in_generate("max_length")
    chat_template: bool = _as_in_generate("chat_template")
    precision: Precision = _as_in_generate("precision")
    trust_remote_code: bool = _as_in_generate("trust_remote_code")

    @model_validator(mode="after")
    def _each_setting_is_used(self) -> Self:
        checked_separator(BLANK_LINE if self.separator is None else self.separator)
        if self.method not in FROM_CHANCES:
            self.refuse_unused(
                _ROLLOUT_SETTINGS, f"with `method` {self.method}, where the judge's spec says what samples"
            )
        elif self.model is None:
            raise ValueError(f"`method` is {self.method}, which needs a `model` to write the rollouts.")
        if self.method != "ratio":
            self.refuse_unused(["min_ratio"], "unless `method` is ratio")
        if self.base_url:
            self.refuse_unused(["precision"], "on a server")
        return self


def label_steps(data: Any, output: Any, **settings: Any) -> Result:
    """Label the steps of every response in `data`: by a judge's verifications, or by rollouts against a verifier."""
    config = LabelStepsSettings.parse({"data": data, "output": output, **settings}, "data label-steps")
    calls = CallCount(config.dry_run)
    path = rows_file(config.output, config.data, config.overwrite)
    reader = Reader(config, needs_responses)
    rows = reader.read_to_disk(config.data)
    distributed = processes.join()
    drop_counts = reader.drop_counts
    stage = Stage().resuming(path, config.overwrite)
    if stage.has_legacy_limits:
        set_default_new_tokens(config, BASE_NEW_TOKENS)
    fixed = {name: value for name, value in config.plain().items() if name not in _FREE}
    saved = SavedWork(path, fixed, fingerprint(rows), config.overwrite, distributed, lambda entry: {"result": entry})
    advice = "Lower --batch-size, --max-new-tokens or --vllm-memory-share."
    if config.method in FROM_CHANCES:
        from rewardkit.commands.generate.sampling import CachingSampler

        builder = reward_builder(config.reward)
        sampler = CachingSampler(config, saved, stage)
        solutions = _solutions(sampler.prompts(rows, drop_counts), config.separator or BLANK_LINE, drop_counts)
        _check_verifier(calls.counted(builder).unloaded)
    else:
        builder = _judge_builder(config)
        unloaded = cast(StepJudge, calls.counted(builder).unloaded)
        solutions = _solutions(((row, []) for row in rows), unloaded.spec.separator, drop_counts)
    _count_calls(calls, config, builder, solutions, saved)
    calls.announce()
    if config.dry_run:
        return Result(*dry_run(calls, drop_counts))
    with explaining_out_of_memory(GenerationError, advice), ExitStack() as stack:
        with sharing_device(config.method in FROM_CHANCES and not config.base_url):
            reward = builder()
        if config.method in FROM_CHANCES:
            stack.enter_context(closing(sampler.open()))
            rollouts = RolloutLabeller(sampler, reward, config.method, config.samples or ROLLOUTS, config.min_ratio)
            label: Any = partial(_rolled, rollouts)
        else:
            label = partial(distributed.map, partial(_judged, cast(StepJudge, reward), config.method))
        saved.use_reward(reward, builder)
        _label_all(label, solutions, saved, config.batch_size * distributed.size)

    summary: dict[str, Any] = {"method": config.method, "reward": processes.described(reward, distributed)}
    if distributed.is_main:
        counts = Counter(dict.fromkeys(("right", "wrong", "unlabelled"), 0))
        labelled = zip(solutions, (Labelled(**saved.get(n)["result"]) for n in range(len(solutions))), strict=True)
        if len(records := DiskDataset(_records(labelled, f"{reward.name}, {config.method}", counts, drop_counts))):
            write_rows(path, records)
        summary |= {
            "solutions": len(solutions),
            "written": len(records),
            "steps": dict(counts),
            "notes": drop_counts.plain(),
        }
        if records:
            saved.finish(sum(saved.get(n).get("outage", False) for n in range(len(solutions))), "solutions")
    summary = distributed.gather(summary)[0]
    if not summary["written"]:
        raise ScoringError(f"no solution got a label: {'; '.join(drop_counts.lines())}")
    if not summary["steps"]["right"] or not summary["steps"]["wrong"]:
        log.warning("all labels are on one side, so nothing can be learnt from these rows alone")
    return Result(summary, _summary_rows(summary), path, lambda: [record for _, record in read_file(path)])


def _label_all(
    label: Callable[[Sequence[Solution]], list[tuple[Labelled, bool]]],
    solutions: DiskDataset[Solution],
    saved: SavedWork,
    batch_size: int,
) -> None:
    """Label and save each solution that has no saved label yet, after a trial on a few.

    `label` gives each solution's result, and whether an outage may have affected it.
    """

    def labelled(numbers: list[int]) -> list[Labelled]:
        results, outages = zip(*label([solutions[n] for n in numbers]), strict=True)
        checked = list(map(_failed_if_unlabelled, results))
        updates = zip(numbers, map(asdict, checked), outages, strict=True)
        saved.put({n: {"result": result, "outage": outage, "reward": saved.reward_id} for n, result, outage in updates})
        return checked

    def is_done(fields: Fields) -> bool:
        # Trying again is cheap: its answers so far are in the judge's cache, or among the saved rollouts.
        if not saved.has_current_reward(fields) or fields["result"]["failure"] or fields.get("outage"):
            return False
        return not any(note in _INCOMPLETE for note, _ in fields["result"]["notes"])

    pending = saved.distributed.gather([n for n in range(len(solutions)) if not is_done(saved.get(n))])[0]
    done = len(solutions) - len(pending)
    if done:
        log.info(f"resuming after {done:,} rows")
    with progress("labelling", len(solutions), done) as advance:
        if pending and not done:
            first = pending[: min(TRIAL_SOLUTIONS, batch_size)]
            rest = pending[len(first) :]
            results = labelled(first)
            others = []
            if rest and all(result.failure for result in results):
                others = rest[:: -math.ceil(len(rest) / TRIAL_SOLUTIONS)]  # the data may be sorted
                results += labelled(others)
            if all(result.failure for result in results):
                raise ScoringError(f"none of the first {len(results)} solutions got a label: {results[0].failure}")
            pending = sorted(set(rest) - set(others))
            advance(done := len(results), "")
        for numbers in chunks(pending, batch_size):
            labelled(numbers)
            advance(done := done + len(numbers), "")


def _count_calls(
    calls: CallCount,
    settings: LabelStepsSettings,
    builder: RewardBuilder,
    solutions: DiskDataset[Solution],
    saved: SavedWork,
) -> None:
    view = saved.read_only_view(calls, builder)
    rollouts = settings.samples or ROLLOUTS

    def rehearse(reward: Reward, batch: Sequence[Solution]) -> list[tuple[Labelled, bool]]:
        if settings.method in FROM_CHANCES:
            # At most: the solution itself, and rollouts from the prompt and from the end of each step.
            sizes = ((solution.row, 1, 1 + rollouts * (1 + len(solution.spans))) for solution in batch)
            calls.add_unknown(builder, sizes)
        else:
            saved.distributed.map(partial(_judged, cast(StepJudge, reward), settings.method), batch)
        return [(Labelled([True]), False)] * len(batch)

    batch_size = settings.batch_size * saved.distributed.size
    calls.add(
        builder, lambda reward: _label_all(partial(rehearse, reward), solutions, view, batch_size), saved.distributed
    )


def _judge_builder(settings: LabelStepsSettings) -> RewardBuilder:
    options = settings.model_dump(include={"samples", "separator"}, exclude_none=True)
    advice = (
        f"The method {settings.method} needs a reward of type step-judge. With a verifier, choose one such as soft."
    )
    try:
        builder = reward_builder(settings.reward, options=options)
    except InputError as error:
        reward_builder(settings.reward)  # if the spec itself is at fault, raise that error alone
        raise InputError(f"{error} {advice}") from None
    return RewardBuilder(lambda: _checked_judge(builder(), settings, advice), models=builder.models)


def _checked_judge(judge: Reward, settings: LabelStepsSettings, advice: str) -> StepJudge:
    if not isinstance(judge, StepJudge):
        raise InputError(f"{judge.name} does not verify steps. {advice}")
    unused = ["aggregate", "format_gate", *(["vote"] if settings.method == "outcome-consistency" else [])]
    try:
        judge.spec.refuse_unused(unused, f"on the labels of {settings.method}")
    except ValueError as error:
        raise InputError(f"in the judge's spec, {error}") from None
    if "samples" not in judge.spec.model_fields_set:
        judge.spec.samples = VERIFICATIONS
    return judge


def _check_verifier(reward: Reward) -> None:
    if reward.relative:
        raise InputError(f"{reward.name} only compares responses. Rollouts need a verifier that passes or fails each.")


def _solutions(
    prompts: Iterable[tuple[Row, list[int]]], separator: str, drop_counts: DropCounts
) -> DiskDataset[Solution]:
    """A solution for each response that has a complete step. `prompts` are rows with their prompt tokens."""
    solutions = DiskDataset[Solution]()
    for row, prompt in prompts:
        for single, finished in _responses(row):
            spans = steps_of(single.samples()[0], separator)
            truncated_at = None
            if spans and not finished:
                truncated_at = spans.pop()[0]
                drop_counts.add("solutions that were cut off, and lose their last step", row.where)
            if spans:
                solutions.append(Solution(single, spans, truncated_at, prompt))
            else:
                drop_counts.add("solutions left out, with no whole step", row.where)
    if len(solutions) > 1 and all(len(solution.spans) == 1 for solution in solutions):
        log.warning("every solution is one step. If their steps are lines, give --separator '\\n'")
    return solutions


def _responses(row: Row) -> Iterator[tuple[Row, bool]]:
    """Each response as a row of its own, and whether it is finished, as far as `generate` has recorded that."""
    group_columns = ("finished", "chosen_finished", "rejected_finished", TOKENS)
    meta = {name: value for name, value in row.meta.items() if name not in group_columns}
    if row.desirable is not None:
        meta["label"] = row.desirable
    if any(label is not None for label in row.step_labels or ()):
        meta["labels"] = list(row.step_labels or ())
    for single in row.singles():
        yield replace(single, meta=meta), single.responses[0] not in row.unfinished


def _judged(judge: StepJudge, method: str, solutions: Sequence[Solution]) -> list[tuple[Labelled, bool]]:
    """Each solution's labels by a step judge, and whether an outage may have affected them."""
    results = []
    all_findings = judge.verify(
        [(solution.sample, solution.spans) for solution in solutions], refine=method == "meta-critique"
    )
    for solution, findings in zip(solutions, all_findings, strict=True):
        if findings.failure:
            result = Labelled(failure=findings.failure)
        elif method == "outcome-consistency":
            result = by_outcome_consistency(findings)
        else:
            result = by_step_consistency(findings, judge.spec.vote)
        if solution.truncated_at is not None:
            result.final = None
        elif result.final is None and not result.failure:
            result.notes.append(("solutions with no final verdict, as the vote was tied", None))
        result.notes += [("verifications not read", fault) for fault in findings.faults]
        results.append((result, bool(findings.failure) and not findings.response_fault))
    return results


def _rolled(rollouts: RolloutLabeller, solutions: Sequence[Solution]) -> list[tuple[Labelled, bool]]:
    rollouts.lapses.clear()
    results = rollouts(solutions)
    return [(result, n in rollouts.lapses) for n, result in enumerate(results)]


def _failed_if_unlabelled(result: Labelled) -> Labelled:
    if result.failure or any(label is not None for label in result.labels):
        return result
    return replace(result, failure="; ".join(dict.fromkeys(note for note, _ in result.notes)))


def _records(
    labelled: Iterable[tuple[Solution, Labelled]], source: str, counts: Counter[str], drop_counts: DropCounts
) -> Iterator[dict[str, Any]]:
    for solution, result in labelled:
        row = solution.row
        text = solution.sample.response_text
        for note, detail in result.notes:
            drop_counts.add(note, f"{row.where}: {detail}" if detail else row.where)
        if result.failure:
            drop_counts.add("solutions left out, with no label", f"{row.where}: {result.failure}")
            continue
        labels = result.labels + [None] * (len(solution.spans) - len(result.labels))
        counts.update("unlabelled" if label is None else "wrong" if label < 0.5 else "right" for label in labels)
        steps = {"completions": [text[start:end] for start, end in solution.spans], "labels": result.labels}
        yield own_layout.record(row, {**steps, "label": result.final, **result.columns, "labelled_by": source})


def _summary_rows(summary: dict[str, Any]) -> SummaryRows:
    summary_rows = [
        ("Labelled", "{written:,} of {solutions:,} solutions, by {method}".format(**summary)),
        ("Steps", "{right:,} right, {wrong:,} wrong, {unlabelled:,} with no label".format(**summary["steps"])),
    ]
    return summary_rows + usage(summary["reward"]) + tallied(summary["notes"])
