"""`rewardkit data label-steps`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Literal, Self, cast

from pydantic import Field, model_validator

from rewardkit.commands.data.steps.by_judge import VERIFICATIONS, judge_builder, label_by_judge
from rewardkit.commands.data.steps.by_rollouts import RolloutLabeller
from rewardkit.commands.data.steps.labelling import Labeller, label_all
from rewardkit.commands.data.steps.solutions import Solution, split_solutions
from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.generate.sampling_defaults import BASE_NEW_TOKENS, MEMORY_ADVICE, Stage, set_default_new_tokens
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.outputs import read_rows, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.saved_work import SavedWork
from rewardkit.commands.settings import SAMPLED_TOKENS_HELP, ConvertSettings, DryRunSettings
from rewardkit.core.console import log
from rewardkit.core.errors import GenerationError, InputError, ScoringError, explaining_out_of_memory
from rewardkit.core.loading.specs import RewardBuilder, reward_builder
from rewardkit.core.reward import Reward
from rewardkit.core.steps import BLANK_LINE, checked_separator
from rewardkit.engine.distributed import processes
from rewardkit.engine.model_settings import LoadingSettings
from rewardkit.engine.settings import Precision
from rewardkit.engine.templates.settings import TEMPLATE_SETTINGS, TemplateSettings
from rewardkit.generation.settings import GeneratorSettings
from rewardkit.generation.vllm.sharing import sharing_device
from rewardkit.judges.counting import CallCount
from rewardkit.judges.steps.judge import StepJudge
from rewardkit.judges.steps.labels import DEFAULT_MIN_RATIO, LABEL_FROM_PROBS, StepLabels
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.reader import Reader, needs_responses
from rewardkit.reports.summaries import SummaryRows, drop_rows, usage

ROLLOUTS = 8
_MODEL_ONLY = ("tokenizer", "max_length", "chat_template", "precision", "trust_remote_code", *TEMPLATE_SETTINGS)
_ROLLOUT_ONLY = ("model", "max_new_tokens", "temperature", "seed", *_MODEL_ONLY, *GeneratorSettings.model_fields)


def _as_in_generate(name: str) -> Any:
    return GenerateSettings.model_fields[name]


class LabelStepsSettings(DryRunSettings, LoadingSettings, TemplateSettings, GeneratorSettings, ConvertSettings):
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
        DEFAULT_MIN_RATIO,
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
        if self.method not in LABEL_FROM_PROBS:
            self.refuse_unused(
                [*_ROLLOUT_ONLY, "revision", "device"],
                f"with `method` {self.method}, where the judge's spec says what samples",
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
    saved = SavedWork(config, rows, distributed, lambda entry: {"result": entry})
    if config.method in LABEL_FROM_PROBS:
        from rewardkit.commands.generate.sampling import CachingSampler

        builder = reward_builder(config.reward)
        sampler = CachingSampler(config, saved, stage)
        solutions = split_solutions(sampler.prompts(rows, drop_counts), config.separator or BLANK_LINE, drop_counts)
        if (verifier := calls.counted(builder).unloaded).relative:
            raise InputError(
                f"{verifier.name} only compares responses. Rollouts need a verifier that passes or fails each."
            )
    else:
        options = config.model_dump(include={"samples", "separator"}, exclude_none=True)
        builder = judge_builder(config.reward, config.method, options)
        unloaded = cast(StepJudge, calls.counted(builder).unloaded)
        solutions = split_solutions(((row, []) for row in rows), unloaded.spec.separator, drop_counts)
    _count_calls(calls, config, builder, solutions, saved)
    calls.announce()
    if config.dry_run:
        return Result(*dry_run(calls, drop_counts))
    with explaining_out_of_memory(GenerationError, MEMORY_ADVICE), ExitStack() as stack:
        with sharing_device(config.method in LABEL_FROM_PROBS and not config.base_url):
            reward = builder()
        if config.method in LABEL_FROM_PROBS:
            stack.enter_context(closing(sampler.open()))
            label: Labeller = RolloutLabeller(
                sampler, reward, config.method, config.samples or ROLLOUTS, config.min_ratio
            )
        else:
            label = partial(distributed.map, partial(label_by_judge, cast(StepJudge, reward), config.method))
        saved.use_reward(reward, builder)
        label_all(label, solutions, saved, config.batch_size * distributed.size)

    summary: dict[str, Any] = {"method": config.method, "reward": processes.described(reward, distributed)}
    if distributed.is_main:
        counts = Counter(dict.fromkeys(("right", "wrong", "unlabelled"), 0))
        labelled = ((solution, StepLabels(**saved.get(n)["result"])) for n, solution in enumerate(solutions))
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
    summary = distributed.broadcast(summary)
    if not summary["written"]:
        raise ScoringError(f"no solution got a label: {'; '.join(drop_counts.lines())}")
    if not summary["steps"]["right"] or not summary["steps"]["wrong"]:
        log.warning("all labels are on one side, so nothing can be learnt from these rows alone")
    return Result(summary, _summary_rows(summary), path, lambda: read_rows(path))


def _count_calls(
    calls: CallCount,
    settings: LabelStepsSettings,
    builder: RewardBuilder,
    solutions: DiskDataset[Solution],
    saved: SavedWork,
) -> None:
    view = saved.read_only_view(calls, builder)
    rollouts = settings.samples or ROLLOUTS

    def rehearse(reward: Reward, batch: Sequence[Solution]) -> list[tuple[StepLabels, bool]]:
        if settings.method in LABEL_FROM_PROBS:
            # At most: the solution itself, and rollouts from the prompt and from the end of each step.
            sizes = ((solution.row, 1, 1 + rollouts * (1 + len(solution.spans))) for solution in batch)
            calls.add_unknown(builder, sizes)
        else:
            saved.distributed.map(partial(label_by_judge, cast(StepJudge, reward), settings.method), batch)
        return [(StepLabels([True]), False)] * len(batch)

    batch_size = settings.batch_size * saved.distributed.size
    calls.add(
        builder, lambda reward: label_all(partial(rehearse, reward), solutions, view, batch_size), saved.distributed
    )


def _records(
    labelled: Iterable[tuple[Solution, StepLabels]], source: str, counts: Counter[str], drop_counts: DropCounts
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
    return summary_rows + usage(summary["reward"]) + drop_rows(summary["notes"])
