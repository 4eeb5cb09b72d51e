"""`rewardkit generate`."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.generate.calls import count_generation
from rewardkit.commands.generate.job import Job, Prompts, content_of, fields_of
from rewardkit.commands.generate.sampling_defaults import BASE_NEW_TOKENS, Stage, set_default_new_tokens
from rewardkit.commands.generate.search import Response
from rewardkit.commands.generate.search_vote import voted
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.saved_work import SavedWork
from rewardkit.core.console import log
from rewardkit.core.errors import GenerationError, InputError, explaining_out_of_memory
from rewardkit.core.loading.specs import reward_builder
from rewardkit.engine.distributed import processes
from rewardkit.engine.templates.options import KWARGS, template_kwargs
from rewardkit.generation.generator import Generator, Request
from rewardkit.generation.settings import FREE_ON_RESUME
from rewardkit.generation.vllm.sharing import sharing_device
from rewardkit.judges.calls.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts import own_layout
from rewardkit.preference.layouts.columns import tools_of
from rewardkit.preference.layouts.sampled import TOKENS
from rewardkit.preference.reader import Reader
from rewardkit.preference.readers.formats import read_file
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.preference.settings import OF_READING
from rewardkit.reports import summaries

_FREE = (
    FREE_ON_RESUME | OF_READING | {"retries", "output", "overwrite", "batch_size", "write", "vote_weight", "dry_run"}
)
#: If more than this fraction is truncated at a limit that the user set, they want continuations of that length.
FIXED_LENGTH_FRACTION = 0.9


def generate(*, model: Any, data: Any, output: Any, **settings: Any) -> Result:
    """Sample `group_size` responses to each prompt. With a `reward`, score them and keep all, the best or a pair.

    `search=True` has the reward guide each step, and `write="vote"` picks a response by a vote on the final answers.
    """
    stage: Stage = settings.pop("_stage", Stage())  # given by `winrate` and `study`
    config = GenerateSettings.parse({"model": model, "data": data, "output": output, **settings}, "generate")
    calls = CallCount(config.dry_run)
    path = rows_file(config.output, config.data, config.overwrite)
    reader = Reader(config, only_prompts=True)
    rows = reader.read_to_disk(config.data)
    distributed = processes.join()
    stage = stage.resuming(path, config.overwrite)
    if stage.has_legacy_limits or config.generator == "openai":
        set_default_new_tokens(config, BASE_NEW_TOKENS)
    fixed = {name: value for name, value in config.plain().items() if name not in _FREE}
    saved = SavedWork(path, fixed, fingerprint(rows), config.overwrite, distributed, fields_of)
    builder = None if config.reward is None else reward_builder(config.reward)
    if config.temperature == 0 and (config.group_size > 1 or config.search):
        log.warning("at `temperature` 0 all responses to a prompt are the same")
    if config.base_url:
        # The main process sends all requests, as it alone can save each response as it arrives.
        config.concurrency *= distributed.size
    if config.generator == "openai":
        sampler = None
        prompts, open_generator = _hosted_prompts(config, rows)
    else:
        from rewardkit.commands.generate.sampling import Sampler

        sampler = Sampler(config, distributed, stage)
        encoded = enumerate(sampler.prompts(rows, reader.drop_counts))
        open_generator = sampler.open
        prompts = DiskDataset((row, Request(ids, config.group_size, (config.seed, n))) for n, (row, ids) in encoded)
    count_generation(calls, config, prompts, saved, builder)
    calls.announce()
    if config.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    advice = "Lower --batch-size, --max-new-tokens or --vllm-memory-share."
    with explaining_out_of_memory(GenerationError, advice):
        with sharing_device(not config.base_url):
            reward = builder() if builder else None
        saved.use_reward(reward, builder)
        job = Job(config, prompts, saved, reward, sampler)
        with closing(open_generator()) as generator:
            try:
                job.run(generator)
            except GenerationError:
                if job.has_no_response():
                    saved.discard()  # otherwise the journal would refuse the corrected settings
                raise

    summary: dict[str, Any] = {"reward": processes.described(reward, distributed)} if reward else {}
    if distributed.is_main:
        summary |= {"prompts": len(prompts), **dict.fromkeys(("replies", "cut_off", "failed", "unscored"), 0)}
        summary["written"] = write_rows(path, _records(config, job, summary, reader.drop_counts, stage.counts_tokens))
        summary["notes"] = reader.drop_counts.plain()
        if not summary["written"]:
            log.warning(f"no row was written: {'; '.join(reader.drop_counts.lines())}")
        responses = (response for _, group in job.groups() for response in group)
        retryable = sum(bool(response.get("outage") or response.get("rescore")) for response in responses)
        saved.finish(retryable, "responses or scores")
    summary = distributed.gather(summary)[0]
    return Result(summary, summaries.generation(summary), path, lambda: [record for _, record in read_file(path)])


def _hosted_prompts(settings: GenerateSettings, rows: DiskDataset[Row]) -> tuple[Prompts, Callable[[], Generator]]:
    from rewardkit.generation.hosted.chat import ChatGenerator

    def request(number: int, row: Row) -> Request:
        try:
            kwargs = template_kwargs(row.meta.get(KWARGS))
        except InputError as error:
            raise InputError(f"{row.where}: {error}") from None
        seed = (settings.seed, number)
        return Request([], settings.group_size, seed, row.prompt, tools_of(row.meta), template_kwargs=kwargs)

    prompts = DiskDataset((row, request(number, row)) for number, row in enumerate(rows))

    def open_generator() -> Generator:
        return ChatGenerator(str(settings.model), settings)

    return prompts, open_generator


def _records(
    settings: GenerateSettings, job: Job, counts: dict[str, Any], drop_counts: DropCounts, counts_tokens: bool
) -> Iterator[dict[str, Any]]:
    pick: Callable[..., dict[str, Any] | None] = _listed if settings.write == "lists" else _vote
    if settings.write in ("best", "pairs"):
        pick = partial(_ranked, is_fixed_length=_is_fixed_length(settings, job))
    scored = 0
    total = 0.0
    for row, group in job.groups():
        responses = [response for response in group if not response["failure"]]
        counts["replies"] += len(responses)
        counts["failed"] += len(group) - len(responses)
        counts["cut_off"] += sum(not response["finished"] for response in responses)
        for response in group:
            if response["failure"]:
                drop_counts.add("replies not generated", f"{row.where}: {response['failure']}")
            elif settings.reward is not None and response.get("score") is None:
                counts["unscored"] += 1
                drop_counts.add(
                    "replies not scored", f"{row.where}: {response.get('reason') or 'nothing to compare it with'}"
                )
            elif settings.reward is not None:
                scored = scored + 1
                total = total + response["score"]
            if response.get("read_in_part"):
                drop_counts.add("replies that the reward read in part", row.where)
            for note, reason in response.get("notes", ()):
                drop_counts.add(note, f"{row.where}: {reason}" if reason else row.where)
        if fields := pick(settings, responses, row, drop_counts):
            if counts_tokens:
                fields[TOKENS] = [response.get("tokens") for response in responses]
            yield own_layout.record(replace(row, responses=()), fields)
        else:
            drop_counts.add(f"prompts left out, with no {_LACKING[settings.write]}", row.where)
    if settings.reward is not None:
        counts["mean"] = total / scored


_LACKING = {
    "lists": "reply",
    "best": "whole, scored reply",
    "pairs": "two different scores",
    "vote": "reply that votes",
}


def _vote(
    settings: GenerateSettings, responses: list[Response], row: Row, drop_counts: DropCounts
) -> dict[str, Any] | None:
    if settings.reward is None:
        return voted(responses, "equal", row.where, drop_counts)
    return voted([it for it in responses if it.get("score") is not None], settings.vote_weight, row.where, drop_counts)


def _is_fixed_length(settings: GenerateSettings, job: Job) -> bool:
    """Whether a model of ours was asked for continuations of one length, as a base model is."""
    if settings.generator == "openai" or "max_new_tokens" not in settings.model_fields_set:
        return False
    truncated = fmean(
        not response["finished"] for _, group in job.groups() for response in group if not response["failure"]
    )
    if truncated > FIXED_LENGTH_FRACTION:
        log.warning(
            f"{truncated:.0%} of the responses are truncated, so they are ranked as continuations of a fixed length. "
            "For whole responses, raise --max-new-tokens"
        )
    return truncated > FIXED_LENGTH_FRACTION


def _listed(
    settings: GenerateSettings, responses: list[Response], row: Row, drop_counts: DropCounts
) -> dict[str, Any] | None:
    if not responses:
        return None
    return {
        "responses": list(map(content_of, responses)),
        "scores": None if settings.reward is None else [response.get("score") for response in responses],
        "finished": [response["finished"] for response in responses],
    }


def _ranked(
    settings: GenerateSettings, responses: list[Response], row: Row, drop_counts: DropCounts, is_fixed_length: bool
) -> dict[str, Any] | None:
    """A truncated response is no example to learn from, and its score is that of a part."""
    scored = [response for response in responses if response.get("score") is not None]
    candidates = [response for response in scored if response["finished"] or is_fixed_length]
    for _ in range(len(scored) - len(candidates)):
        drop_counts.add("truncated responses passed over (raise --max-new-tokens)", row.where)
    if not candidates:
        return None
    best, worst = (pick(candidates, key=lambda response: response["score"]) for pick in (max, min))
    if settings.write == "pairs" and best["score"] == worst["score"]:
        return None
    if settings.write == "best":
        return {"response": content_of(best), "score": best["score"], "finished": best["finished"]}
    sides = {"chosen": best, "rejected": worst}
    fields = {side: content_of(response) for side, response in sides.items()}
    return fields | {f"{side}_{name}": sides[side][name] for name in ("score", "finished") for side in sides}
