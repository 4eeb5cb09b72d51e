"""`rewardkit generate`."""

from collections.abc import Callable
from contextlib import closing, nullcontext
from functools import partial
from typing import Any

from rewardkit.commands.dry_run import dry_run
from rewardkit.commands.generate.calls import count_generation
from rewardkit.commands.generate.job import Job, Prompts, fields_of
from rewardkit.commands.generate.records import output_records
from rewardkit.commands.generate.sampling_defaults import BASE_NEW_TOKENS, MEMORY_ADVICE, Stage, set_default_new_tokens
from rewardkit.commands.generate.search import Searcher
from rewardkit.commands.generate.settings import GenerateSettings
from rewardkit.commands.outputs import read_rows, rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.saved_work import SavedWork
from rewardkit.core.console import log
from rewardkit.core.errors import GenerationError, InputError, explaining_out_of_memory
from rewardkit.core.loading.specs import reward_builder
from rewardkit.engine.distributed import processes
from rewardkit.engine.templates.options import KWARGS, template_kwargs
from rewardkit.generation.generator import Generator, Request
from rewardkit.generation.vllm.sharing import sharing_device
from rewardkit.judges.counting import CallCount
from rewardkit.preference.disk_dataset import DiskDataset
from rewardkit.preference.layouts.columns import tools_of
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row
from rewardkit.reports import episode_summaries, summaries


def generate(*, model: Any, data: Any, output: Any, **settings: Any) -> Result:
    """Sample `group_size` responses to each prompt. With a `reward`, score them and keep all, the best or a pair.

    `search="beam"` or `"mcts"` has the reward guide each step, and `write="vote"` picks a response by a vote on the
    final answers.
    """
    stage: Stage = settings.pop("_stage", Stage())  # given by a command that samples as one of its stages
    config = GenerateSettings.parse({"model": model, "data": data, "output": output, **settings}, "generate")
    calls = CallCount(config.dry_run)
    path = rows_file(config.output, config.data, config.overwrite)
    reader = Reader(
        config, _has_no_prefix if config.has_episodes or config.generator == "openai" else None, only_prompts=True
    )
    rows = reader.read_to_disk(config.data)
    distributed = processes.join()
    stage = stage.resuming(path, config.overwrite)
    if stage.has_legacy_limits or config.generator == "openai":
        set_default_new_tokens(config, BASE_NEW_TOKENS)
    saved = SavedWork(config, rows, distributed, fields_of)
    builder = None if config.reward is None else reward_builder(config.reward)
    searcher = Searcher(config) if config.search else None
    if config.temperature == 0 and (config.group_size > 1 or config.search):
        log.warning("at `temperature` 0 all responses to a prompt are the same")
    if config.base_url and not config.has_episodes:
        # The main process sends all requests, as it alone can save each response as it arrives.
        config.concurrency *= distributed.size
    runner = None
    if config.generator == "openai":
        sampler = None
        prompts, open_generator = _hosted_prompts(config, rows)
    else:
        from rewardkit.commands.generate.sampling import Sampler

        sampler = Sampler(config, distributed, stage, continues=True)
        if config.has_episodes:
            from rewardkit.rollouts.episodes.runner import EpisodeRunner

            runner = EpisodeRunner(config, sampler.renderer)
        # An episode's prompt is never truncated: its turns get the room that is left.
        encoded = enumerate(sampler.prompts(rows, reader.drop_counts, room_for=1 if runner else 0))
        open_generator = sampler.open
        prompts = DiskDataset((row, Request(ids, config.group_size, (config.seed, n))) for n, (row, ids) in encoded)
    count_generation(calls, config, prompts, saved, builder, searcher)
    calls.announce()
    if config.dry_run:
        return Result(*dry_run(calls, reader.drop_counts))
    with explaining_out_of_memory(GenerationError, MEMORY_ADVICE):
        with sharing_device(not config.base_url):
            reward = builder() if builder else None
            if searcher and reward and sampler:
                searcher.load(reward, sampler)
        saved.use_reward(reward, builder)
        job = Job(config, prompts, saved, (searcher and searcher.verifier) or reward, sampler, runner, searcher)
        with (
            closing(open_generator()) as generator,
            runner.opened(generator, job.sampling) if runner else nullcontext(),
        ):
            try:
                job.run(generator)
            except GenerationError:
                if job.has_no_response():
                    saved.discard()  # otherwise the journal would refuse the corrected settings
                raise

    summary: dict[str, Any] = {"reward": processes.described(reward, distributed)} if reward else {}
    if searcher and sampler:
        summary["model_tokens"] = sampler.model_tokens()
    if searcher and searcher.verifier:
        summary["verifier"] = processes.described(searcher.verifier, distributed)
    if distributed.is_main:
        summary |= {"prompts": len(prompts), **dict.fromkeys(("replies", "cut_off", "failed", "unscored"), 0)}
        summary["written"] = write_rows(path, output_records(job, summary, reader.drop_counts, stage.counts_tokens))
        summary["notes"] = reader.drop_counts.plain()
        if runner:
            episode_summaries.warn(summary["episodes"])
        if not summary["written"]:
            log.warning(f"no row was written: {'; '.join(reader.drop_counts.lines())}")
        responses = (response for _, group in job.groups() for response in group)
        summary["retryable"] = sum(bool(response.get("outage") or response.get("rescore")) for response in responses)
        saved.finish(summary["retryable"], "responses or scores")
    summary = distributed.broadcast(summary)
    summary_rows = episode_summaries.rows(summary.get("episodes")) + summaries.generation(summary)
    if searcher:
        through_model = f"; {summary['model_tokens']:,} went through the model" if summary["model_tokens"] else ""
        summary_rows.insert(1, ("Searched", f"{summary['search_tokens']:,} tokens were sampled{through_model}"))
        summary_rows += summaries.usage(summary.get("verifier"))
    return Result(summary, summary_rows, path, lambda: read_rows(path))


def _has_no_prefix(row: Row) -> str | None:
    return (
        "an episode or an OpenAI-compatible server cannot go on from its `response_prefix`"
        if row.response_prefix
        else None
    )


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
    return prompts, partial(ChatGenerator, str(settings.model), settings)
