"""A report as one HTML file that needs no network. The only script that it may run is our own search."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2

from rewardkit.reports.summaries import SummaryRows

Table = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class Searchable:
    heading: str
    note: str
    rows: Table
    #: The columns that get a list of their values to choose from.
    filters: Sequence[str]


def _shipped(name: str) -> str:
    return files("rewardkit.reports").joinpath(name).read_text(encoding="utf-8")


def _render(**values: Any) -> str:
    return jinja2.Template(_shipped("page.html"), autoescape=True).render(**values)


def page(
    title: str,
    facts: SummaryRows,
    *,
    warnings: Sequence[str],
    plots: Mapping[str, str],
    settings: Mapping[str, Any],
    tables: Mapping[str, Table] | None = None,
    figures: Mapping[str, Table] | None = None,
    searchable: Searchable | None = None,
) -> str:
    """`figures` are tables of short cells, and `tables` of texts."""
    images = [(heading, base64.b64encode(svg.encode()).decode()) for heading, svg in plots.items()]
    search = {}
    if searchable and searchable.rows:
        script = _shipped("search.js")
        search = {
            "search": searchable,
            "choices": {name: list(dict.fromkeys(row[name] for row in searchable.rows)) for name in searchable.filters},
            "script": script,
            "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        }
    listed = {"tables": (tables or {}).items(), "figures": (figures or {}).items()}
    return _render(title=title, facts=facts, warnings=warnings, plots=images, settings=settings, **listed, **search)


def fact_table(facts: SummaryRows) -> str:
    return _render(fragment=True, facts=facts)
