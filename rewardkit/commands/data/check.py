"""`rewardkit data check` and `convert`."""

from collections.abc import Callable
from typing import Any

from rewardkit.commands.data.view_settings import CheckSettings
from rewardkit.commands.outputs import rows_file, write_rows
from rewardkit.commands.results import Result
from rewardkit.commands.settings import ConvertSettings
from rewardkit.core.errors import InputError
from rewardkit.engine.settings import DEFAULT_MAX_LENGTH
from rewardkit.preference.curation.check import Lengths, inspect, measure_words
from rewardkit.preference.curation.split import MIN_PROMPTS
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.layouts.own_layout import records
from rewardkit.preference.reader import Reader
from rewardkit.preference.rows import Row
from rewardkit.reports import summaries


def check_data(data: Any, **settings: Any) -> Result:
    """Report the layout, lengths, truncation, duplicates, contradictions and how often the longer response wins."""
    config = CheckSettings.parse({"data": data, **settings}, "data check")
    reader = Reader(config)
    unshown = DropCounts()
    if config.model is None:
        unit = "words"
        limit = config.max_length or DEFAULT_MAX_LENGTH
        findings = inspect(reader.rows(config.data), lambda row: measure_words(row, limit))
    else:
        unit = "tokens"
        limit, measure = _token_measure(config, reader.drop_counts, unshown)
        findings = inspect(reader.rows(config.data), measure)
    layouts = {source: dict(counts) for source, counts in reader.layouts.items()}
    summary = {"layouts": layouts, "unit": unit, "max_length": limit, **findings}
    summary |= {"unshown": unshown.plain(), "notes": reader.drop_counts.plain()}
    summary["min_prompts_to_hold_out"] = MIN_PROMPTS
    return Result(summary, summaries.data_check(summary))


def _token_measure(
    settings: CheckSettings, drop_counts: DropCounts, unshown: DropCounts
) -> tuple[int, Callable[[Row], Lengths | None]]:
    """The model's `max_length`, and a function that measures a row in its tokens.

    Rows that its chat template cannot show are counted in `unshown`, under the error that training would give.
    """
    from rewardkit.commands.data.views import open_view
    from rewardkit.engine.tokens.examples import count_hidden_reasoning, count_lost_text

    _, _, renderer = open_view(settings)

    def measure(row: Row) -> Lengths | None:
        try:
            untruncated = renderer.render(row.prompt, row.responses, row.meta)
        except InputError as error:
            unshown.add(str(error), row.where)
            return None
        count_lost_text(untruncated, row, drop_counts)
        count_hidden_reasoning(row, renderer, drop_counts)
        fitted = renderer.fit(untruncated)
        responses = range(len(untruncated.response_ranges))
        distinct = {tuple(map(tuple, fitted.sequences_of(response))) for response in responses}
        lengths = [max(map(len, untruncated.sequences_of(response))) for response in responses]
        return Lengths(
            len(untruncated.prompt), lengths, fitted.is_truncated, len(distinct) < len(set(map(str, row.responses)))
        )

    return renderer.max_length, measure


def convert_data(data: Any, output: Any, **settings: Any) -> Result:
    """Write `data` in rewardkit's own layout: `prompt`, `chosen`, `rejected`, and the other columns."""
    config = ConvertSettings.parse({"data": data, "output": output, **settings}, "data convert")
    path = rows_file(config.output, config.data, config.overwrite)
    reader = Reader(config)
    written = write_rows(path, records(reader.rows(config.data)))
    row_count = sum(layouts.total() for layouts in reader.layouts.values())
    summary = {"rows": row_count, "written": written, "notes": reader.drop_counts.plain()}
    return Result(summary, summaries.conversion(summary), path)
