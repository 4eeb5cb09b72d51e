"""`rewardkit data label-steps`."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal, Self, cast

from pydantic import Field, model_validator

from rewardkit.commands.data.step_rollouts import Rollouts, Solution
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.generate.sampling_defaults import FEWEST_NEW_TOKENS, Stage, choose_new_tokens
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.kept_work import Fields, KeptWork
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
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
ENOUGH_TO_TELL = 16
_FREE = FREE_ON_RESUME | OF_READING | {"output", "overwrite", "batch_size", "dry_run"}
#: Notes on a label that lacks some of its evidence. A resumed job asks for that again.
_INCOMPLETE = ("verifications not read", "rollouts not generated, and left out", "rollouts not verified, and left out")
_OF_A_MODEL = ("tokenizer", "max_length", "chat_template", "precision", "trust_remote_code", *TEMPLATE_SETTINGS)
_OF_ROLLOUTS = ("model", "max_new_tokens", "temperature", "seed", *_OF_A_MODEL, *GeneratorSettings.model_fields)


def _as_in_generate(name: str) -> Any:
    return GenerateSettings.model_fields[name]


class LabelStepsSettings(CallingSettings, TemplateSettings, GeneratorSettings, ConvertSettings):
    reward: Any = Field(description="A spec of type step-judge or, for rollouts, a verifier such as math.")
    method: Literal["step-consistency", "outcome-consistency", "meta-critique", "soft", "hard", "progress", "ratio"] = (
        Field("step-consistency", description="The first three ask a judge. The others need rollouts of a --model.")
    )
    samples: int | None = Field(
        None,
        ge=1,
        description=f"Verifications of a solution (the spec's, or {VERIFICATIONS}), or rollouts a step ({ROLLOUTS}).",
    )
    separator: str | None = Field(None, description="The regular expression between steps. By default a blank line.")
    batch_size: int = Field(64, ge=1, description="Solutions that each process finishes before progress is saved.")
    overwrite: bool = _as_in_generate("overwrite")
    model: Any = Field(None, description="The folder or hub id of the model that writes the rollouts.")
    min_ratio: float = Field(
        USUAL_RATIO, gt=0, le=1, description="For `ratio`: the share of the chance before it that a right step keeps."
    )
    max_new_tokens: int | None = Field(None, ge=1, description=f"{SAMPLED_TOKENS_HELP} A truncated one does not pass.")
    temperature: float = Field(1.0, gt=0, description="Divides the logits.")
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
            self.refuse_unused(_OF_ROLLOUTS, f"with `method` {self.method}, where the judge's spec says what samples")
        elif self.model is None:
            raise ValueError(f"`method` is {self.method}, which needs a `model` to write the rollouts.")
        if self.method != "ratio":
            self.refuse_unused(["min_ratio"], "unless `method` is ratio")
        if self.base_url:
            self.refuse_unused(["precision"], "on a server")
        return self


def label_steps(data: Any, output: Any, **settings: Any) -> Result:
    """Label the steps of every response in `data`: by a judge's verifications, or by rollouts against a verifier."""
    chosen = LabelStepsSettings.parse({"data": data, "output": output, **settings}, "data label-steps")
    calls = CallCount(chosen.dry_run)
    path = rows_file(chosen.output, chosen.data, chosen.overwrite)
    reader = Reader(chosen, needs_responses)
    rows = reader.read_to_disk(chosen.data)
    team = processes.join()
    drop_counts = reader.drop_counts
    stage = Stage().resuming(path, chosen.overwrite)
    if stage.has_first_limits:
        choose_new_tokens(chosen, FEWEST_NEW_TOKENS)
    fixed = {name: value for name, value in chosen.plain().items() if name not in _FREE}
    kept = KeptWork(path, fixed, fingerprint(rows), chosen.overwrite, team, lambda entry: {"result": entry})
    advice = "Lower --batch-size, --max-new-tokens or --vllm-memory-share."
    if chosen.method in FROM_CHANCES:
        from rewardkit.commands.generate.sampling import KeepingSampler

        planned = reward_builder(chosen.reward)
        sampler = KeepingSampler(chosen, kept, stage)
        solutions = _solutions(sampler.prompts(rows, drop_counts), chosen.separator or BLANK_LINE, drop_counts)
        _check_verifier(calls.counted(planned).unloaded)
    else:
        planned = _planned_judge(chosen)
        unloaded = cast(StepJudge, calls.counted(planned).unloaded)
        solutions = _solutions(((row, []) for row in rows), unloaded.spec.separator, drop_counts)
    _count(calls, chosen, planned, solutions, kept)
    calls.announce()
    if chosen.dry_run:
        return Result(*dry_run(calls, drop_counts))
    with explaining_out_of_memory(GenerationError, advice), ExitStack() as opened:
        with sharing_device(chosen.method in FROM_CHANCES and not chosen.base_url):
            reward = planned()
        if chosen.method in FROM_CHANCES:
            opened.enter_context(closing(sampler.open()))
            rollouts = Rollouts(sampler, reward, chosen.method, chosen.samples or ROLLOUTS, chosen.min_ratio)
            label: Any = partial(_rolled, rollouts)
        else:
            label = partial(team.map, partial(_judged, cast(StepJudge, reward), chosen.method))
        kept.use_reward(reward, planned)
        _label_all(label, solutions, kept, chosen.batch_size * team.size)

    summary: dict[str, Any] = {"method": chosen.method, "reward": processes.described(reward, team)}
    if team.is_main:
        counts = Counter(dict.fromkeys(("right", "wrong", "unlabelled"), 0))
        labelled = zip(solutions, (Labelled(**kept.get(n)["result"]) for n in range(len(solutions))), strict=True)
        if len(records := DiskDataset(_records(labelled, f"{reward.name}, {chosen.method}", counts, drop_counts))):
            write_rows(path, records)
        summary |= {
            "solutions": len(solutions),
            "written": len(records),
            "steps": dict(counts),
            "notes": drop_counts.plain(),
        }
        if records:
            kept.finish(sum(kept.get(n).get("outage", False) for n in range(len(solutions))), "solutions")
    summary = team.gather(summary)[0]
    if not summary["written"]:
        raise ScoringError(f"no solution got a label: {'; '.join(drop_counts.lines())}")
    if not summary["steps"]["right"] or not summary["steps"]["wrong"]:
        log.warning("all labels are on one side, so nothing can be learnt from these rows alone")
    return Result(summary, _facts(summary), path, lambda: [record for _, record in read_file(path)])


def _label_all(
    label: Callable[[Sequence[Solution]], list[tuple[Labelled, bool]]],
    solutions: DiskDataset[Solution],
    kept: KeptWork,
    batch_size: int,
) -> None:
    """`label` gives each solution's result, and whether an outage may have harmed it."""

    def labelled(numbers: list[int]) -> list[Labelled]:
        results, outages = zip(*label([solutions[n] for n in numbers]), strict=True)
        checked = list(map(_or_failed, results))
        updates = zip(numbers, map(asdict, checked), outages, strict=True)
        kept.put({n: {"result": result, "outage": outage, "reward": kept.reward_id} for n, result, outage in updates})
        return checked

    def is_done(fields: Fields) -> bool:
        # What a failed solution did get is in the judge's cache, or among the kept rollouts.
        if not kept.has_this_reward(fields) or fields["result"]["failure"] or fields.get("outage"):
            return False
        return not any(note in _INCOMPLETE for note, _ in fields["result"]["notes"])

    pending = kept.team.gather([n for n in range(len(solutions)) if not is_done(kept.get(n))])[0]
    done = len(solutions) - len(pending)
    if done:
        log.info(f"resuming after {done:,} rows")
    with progress("labelling", len(solutions), done) as advance:
        if pending and not done:
            first = pending[: min(ENOUGH_TO_TELL, batch_size)]
            rest = pending[len(first) :]
            results = labelled(first)
            others = []
            if rest and all(result.failure for result in results):
                others = rest[:: -math.ceil(len(rest) / ENOUGH_TO_TELL)]  # the data may be sorted
                results += labelled(others)
            if all(result.failure for result in results):
                raise ScoringError(f"none of the first {len(results)} solutions got a label: {results[0].failure}")
            pending = sorted(set(rest) - set(others))
            advance(done := len(results), "")
        for numbers in chunks(pending, batch_size):
            labelled(numbers)
            advance(done := done + len(numbers), "")


def _count(
    calls: CallCount,
    settings: LabelStepsSettings,
    planned: RewardBuilder,
    solutions: DiskDataset[Solution],
    kept: KeptWork,
) -> None:
    view = kept.for_counting(calls, planned)
    rollouts = settings.samples or ROLLOUTS

    def rehearse(reward: Reward, batch: Sequence[Solution]) -> list[tuple[Labelled, bool]]:
        if settings.method in FROM_CHANCES:
            # Each solution, and rollouts from its start and from after each step, unless an earlier one is wrong.
            sizes = ((solution.row, 1, 1 + rollouts * (1 + len(solution.places))) for solution in batch)
            calls.add_unknown(planned, sizes)
        else:
            kept.team.map(partial(_judged, cast(StepJudge, reward), settings.method), batch)
        return [(Labelled([True]), False)] * len(batch)

    batch_size = settings.batch_size * kept.team.size
    calls.add(planned, lambda reward: _label_all(partial(rehearse, reward), solutions, view, batch_size), kept.team)


def _planned_judge(settings: LabelStepsSettings) -> RewardBuilder:
    options = settings.model_dump(include={"samples", "separator"}, exclude_none=True)
    needs = f"The method {settings.method} needs a reward of type step-judge. With a verifier, choose one such as soft."
    try:
        build = reward_builder(settings.reward, options=options)
    except InputError as error:
        reward_builder(settings.reward)  # a fault of the spec itself needs no more words
        raise InputError(f"{error} {needs}") from None
    return RewardBuilder(lambda: _checked_judge(build(), settings, needs), models=build.models)


def _checked_judge(judge: Reward, settings: LabelStepsSettings, needs: str) -> StepJudge:
    if not isinstance(judge, StepJudge):
        raise InputError(f"{judge.name} does not verify steps. {needs}")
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
    solutions = DiskDataset[Solution]()
    for row, prompt in prompts:
        for one, finished in _responses(row):
            places = steps_of(one.samples()[0], separator)
            cut_step = None
            if places and not finished:
                cut_step = places.pop()[0]
                drop_counts.add("solutions that were cut off, and lose their last step", row.where)
            if places:
                solutions.append(Solution(one, places, cut_step, prompt))
            else:
                drop_counts.add("solutions left out, with no whole step", row.where)
    if len(solutions) > 1 and all(len(it.places) == 1 for it in solutions):
        log.warning("every solution is one step. If their steps are lines, give --separator '\\n'")
    return solutions


def _responses(row: Row) -> Iterator[tuple[Row, bool]]:
    """Each response as a row, and whether it is whole, as far as `generate` has recorded that."""
    of_the_group = ("finished", "chosen_finished", "rejected_finished", TOKENS)
    meta = {name: value for name, value in row.meta.items() if name not in of_the_group}
    if row.desirable is not None:
        meta["label"] = row.desirable
    if any(label is not None for label in row.step_labels or ()):
        meta["labels"] = list(row.step_labels or ())
    for one in row.singles():
        yield replace(one, meta=meta), one.responses[0] not in row.unfinished


def _judged(judge: StepJudge, method: str, solutions: Sequence[Solution]) -> list[tuple[Labelled, bool]]:
    results = []
    findings = judge.verify([(it.sample, it.places) for it in solutions], refine=method == "meta-critique")
    for solution, found in zip(solutions, findings, strict=True):
        if found.failure:
            result = Labelled(failure=found.failure)
        elif method == "outcome-consistency":
            result = by_outcome_consistency(found)
        else:
            result = by_step_consistency(found, judge.spec.vote)
        if solution.cut_step is not None:
            result.final = None
        elif result.final is None and not result.failure:
            result.notes.append(("solutions with no final verdict, as the vote was tied", None))
        result.notes += [("verifications not read", fault) for fault in found.faults]
        results.append((result, bool(found.failure) and not found.response_fault))
    return results


def _rolled(rollouts: Rollouts, solutions: Sequence[Solution]) -> list[tuple[Labelled, bool]]:
    rollouts.lapses.clear()
    results = rollouts(solutions)
    return [(result, n in rollouts.lapses) for n, result in enumerate(results)]


def _or_failed(result: Labelled) -> Labelled:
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
        labels = result.labels + [None] * (len(solution.places) - len(result.labels))
        counts.update("unlabelled" if it is None else "wrong" if it < 0.5 else "right" for it in labels)
        steps = {"completions": [text[start:end] for start, end in solution.places], "labels": result.labels}
        yield own_layout.record(row, {**steps, "label": result.final, **result.columns, "labelled_by": source})


def _facts(summary: dict[str, Any]) -> SummaryRows:
    facts = [
        ("Labelled", "{written:,} of {solutions:,} solutions, by {method}".format(**summary)),
        ("Steps", "{right:,} right, {wrong:,} wrong, {unlabelled:,} with no label".format(**summary["steps"])),
    ]
    return facts + usage(summary["reward"]) + tallied(summary["notes"])
