"""Training sequences with their trained tokens marked, for a terminal or a notebook."""

import re
from collections.abc import Iterator, Sequence
from html import escape
from itertools import chain, pairwise
from typing import Any

import click

from rewardkit.reports import summaries
from rewardkit.reports.page import fact_table

Item = dict[str, Any]
#: These mark trained text where there is no colour, and show which blanks and line breaks are trained.
OPENING = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}"
CLOSING = "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
#: Characters that would move the cursor, reorder a line or pass for our marks. Tabs and newlines are safe.
_UNSAFE = re.compile(
    rf"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff{OPENING}{CLOSING}]"
)
_VIEWS = {"policy": "a policy, as align trains it", "reward": "a reward model, as train-rm trains it"}
_INPUTS = {"chat template": "its chat template", "text": "plain text"}
_LEGENDS = {"policy": "carries loss", "reward": "is where the reward is read"}
_MARKED = {"policy": "trained", "reward": "read"}
# Translucent, and with the notebook's own text colour, to suit light and dark themes.
_MARK_STYLE = "background:rgba(46,160,67,.35);color:inherit;padding:0"
_TEXT_STYLE = (
    "white-space:pre-wrap;overflow-wrap:anywhere;text-align:left;margin:0;padding:.5em;"
    "border:1px solid rgba(128,128,128,.4)"
)


def overview(summary: summaries.Summary) -> summaries.SummaryRows:
    shown = f"{summary['rows']:,}"
    if summary["rows_shown"] < summary["rows"]:
        shown = f"the first {summary['rows_shown']:,} of {shown}. --rows shows more, and `data check` checks them all"
    reads = _INPUTS.get(summary["input"], f"--input {summary['input']}")
    return [
        ("Model", f"{summary['model']}, with {reads}, up to {summary['max_length']:,} tokens"),
        ("View", _VIEWS[summary["view"]]),
        ("Rows", shown),
    ]


def as_text(overview: summaries.SummaryRows, items: Sequence[Item], view: str, is_coloured: bool) -> str:
    def styled(text: str, **style: Any) -> str:
        # Line by line, as a pager resets the colour at each.
        return "\n".join(click.style(line, **style) for line in text.split("\n")) if is_coloured else text

    def marked(text: str) -> str:
        return styled(f"{OPENING}{text}{CLOSING}", fg="green")

    blocks = [
        styled(f"--- {_heading(item, view)}", bold=True)
        + "\n"
        + "".join(marked(piece) if is_trained else piece for piece, is_trained in _pieces(item))
        for item in items
    ]
    legend = f"{marked('Marked text')} {_LEGENDS[view]}."
    return "\n\n".join([*blocks, f"{_printable(summaries.as_text(overview))}\n{legend}"])


def as_html(overview: summaries.SummaryRows, items: Sequence[Item], view: str) -> str:
    def marked(text: str) -> str:
        return f'<mark style="{_MARK_STYLE}">{OPENING}{escape(text)}{CLOSING}</mark>'

    table = fact_table([(label, _printable(text)) for label, text in overview])
    blocks = [table, f"<p>{marked('Marked text')} {_LEGENDS[view]}.</p>"]
    for item in items:
        text = "".join(marked(piece) if is_trained else escape(piece) for piece, is_trained in _pieces(item))
        blocks.append(f'<p style="margin:1em 0 .2em"><b>{escape(_heading(item, view))}</b></p>')
        blocks.append(f'<pre style="{_TEXT_STYLE}">\n{text}</pre>')  # HTML drops this first newline, and not the text's
    # These classes keep Jupyter from typesetting what stands between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _heading(item: Item, view: str) -> str:
    parts = [item["row"], "the prompt" if item["response"] is None else f"response {item['response'] + 1}"]
    if item["label"]:
        parts[-1] += f" ({item['label']})"
    if item["sequence"]:
        parts.append(f"sequence {item['sequence'] + 1}")
    counts = [f"{item['tokens']:,} tokens", f"{item['trained_tokens']:,} {_MARKED[view]}"]
    if item["truncated"]:
        counts.append("truncated")
    dropped = f"; as a pair, {item['dropped']}" if item["dropped"] else ""
    return _printable(f"{', '.join(parts)}: {', '.join(counts)}{dropped}")


def _pieces(item: Item) -> Iterator[tuple[str, bool]]:
    """The whole text in order, with whether each piece is trained."""
    offsets = [0, *chain.from_iterable(item["spans"]), len(item["text"])]
    for number, (start, end) in enumerate(pairwise(offsets)):
        yield _printable(item["text"][start:end]), number % 2 == 1


def _printable(text: str) -> str:
    """The text, with each unsafe character replaced by its escape."""
    return _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
