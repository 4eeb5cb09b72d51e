"""A report as one HTML file that needs no network. The only scripts that it may run are our own."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from rewardkit.reports.rollouts.embedding import embedded
from rewardkit.reports.rollouts.sample import RolloutSample
from rewardkit.reports.summaries import SummaryRows

Table = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Searchable:
    """A table with a search box and filters."""

    heading: str
    note: str
    rows: Table
    #: The columns that get a drop-down filter.
    filters: Sequence[str]


def _package_file(name: str) -> str:
    return files("rewardkit.reports").joinpath(name).read_text(encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    return jinja2.Template(_package_file("page.html"), autoescape=True)


def page(
    title: str,
    summary_rows: SummaryRows,
    *,
    warnings: Sequence[str],
    plots: Mapping[str, str],
    settings: Mapping[str, Any],
    tables: Mapping[str, Table] | None = None,
    figures: Mapping[str, Table] | None = None,
    meanings: SummaryRows | None = None,
    plots_first: bool = False,
    searchable: Searchable | None = None,
    rollouts: RolloutSample | None = None,
) -> str:
    """The HTML of a report. `figures` are tables of short cells, and `tables` are tables of long texts."""
    images = [(heading, base64.b64encode(svg.encode()).decode()) for heading, svg in plots.items()]
    scripts = {}
    choices = {}
    search = searchable if searchable and searchable.rows else None
    if search:
        scripts["search"] = _package_file("search.js")
        choices = {name: list(dict.fromkeys(row[name] for row in search.rows)) for name in search.filters}
    viewer = None
    if rollouts:
        scripts["viewer"] = _package_file("rollouts/viewer.js")
        viewer = {
            "note": rollouts.note,
            "markup": _package_file("rollouts/viewer.html"),
            "data": embedded(rollouts.groups).decode(),
        }
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values()]
    return _template().render(
        title=title,
        summary=summary_rows,
        warnings=warnings,
        settings=settings,
        plots=images,
        plots_first=plots_first,
        tables=(tables or {}).items(),
        figures=(figures or {}).items(),
        meanings=meanings,
        scripts=scripts,
        script_hashes=hashes,
        viewer=viewer,
        search=search,
        choices=choices,
    )


def fact_table(summary_rows: SummaryRows) -> str:
    return _template().render(fragment=True, summary=summary_rows)
