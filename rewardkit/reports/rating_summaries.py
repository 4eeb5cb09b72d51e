"""Agreement with numeric ratings, as summary rows and as a table."""

from collections.abc import Sequence

from rewardkit.reports.summaries import Summary, SummaryRows


def number(value: float | None, interval: Sequence[float] | None, style: str = ".3f") -> str:
    """Such as "0.412 (0.350 to 0.471)"."""
    if value is None:
        return "undefined"
    return f"{value:{style}}" + (f" ({interval[0]:{style}} to {interval[1]:{style}})" if interval else "")


def estimate(statistics: Summary, name: str, style: str = ".3f") -> str:
    return number(statistics[name], statistics[f"{name}_interval"], style)


def _spearman(statistics: Summary) -> str:
    measured = f"{estimate(statistics, 'spearman')} on {statistics['scored']:,} responses"
    return f"{measured}; length alone {estimate(statistics, 'spearman_of_longer')}"


def _over_length(statistics: Summary) -> str:
    """The key of the lead over length. Where shorter responses are rated higher, shortness is the baseline."""
    return "spearman_over_shorter" if (statistics["spearman_of_longer"] or 0) < 0 else "spearman_over_longer"


def _error(attribute: Summary) -> str:
    return (
        f"MAE {estimate(attribute, 'mae', '.4g')}, RMSE {attribute['rmse']:.4g}; "
        f"the best constant has {attribute['mae_of_constant']:.4g} and {attribute['rmse_of_constant']:.4g}"
    )


def agreement(summary: Summary, prefix: str = "", is_on_scale: bool = True) -> SummaryRows:
    """`is_on_scale` says that the scores are meant as ratings, without which an error may mean nothing."""
    attributes = summary["attributes"]
    several = attributes if len(attributes) > 1 else {}
    note = "The mean over attributes. " * bool(several) + "Intervals are 95%"
    if summary["spearman"] is None:
        note = "A correlation needs ratings that differ, and scores that differ"
    rows = [(f"{prefix}Spearman", f"{_spearman(summary)}. {note}")]
    rows += [(f"  {name}", _spearman(attribute)) for name, attribute in several.items()]
    lead = _over_length(summary)
    if interval := summary[f"{lead}_interval"]:
        low, high = (round(end, 9) for end in interval)  # a reward that is length itself differs only by rounding
        verdict = "better than" if low > 0 else "worse than" if high < 0 else "within noise of"
        baseline = f"preferring the {lead.removeprefix('spearman_over_')} response"
        rows.append(("Against length", f"{estimate(summary, lead, '+.3f')}: {verdict} {baseline}"))
    rows.append((f"{prefix}Pearson", estimate(summary, "pearson")))
    for name, attribute in attributes.items():
        means = "the mean score is {mean_score:.4g}, and the mean rating {mean_rating:.4g}".format(**attribute)
        text = (
            _error(attribute) if is_on_scale else f"if scores are on the ratings' scale ({means}): {_error(attribute)}"
        )
        rows.append((f"Error in {name}", text))
    return rows


def measurement(summary: Summary) -> SummaryRows:
    """For `eval` and `judge check`."""
    if not summary["scored"]:
        return [("Spearman", "none: no unseen row has a score. Evaluate on prompts that were not trained on")]
    rows = agreement(summary, is_on_scale=False)
    bias = "the scores' rank correlation with length, less the ratings'"
    rows.append(("Length bias", f"{estimate(summary, 'length_bias', '+.3f')}: {bias}"))
    rows += [(f"Subset {name}", _spearman(subset)) for name, subset in summary["subsets"].items()]
    if parts := summary["read_from_parts"]:
        others = ", and the value for the others" * (len(parts) < len(summary["attributes"]))
        rows.append(("Compared with", f"the score's own part for {', '.join(parts)}{others}"))
    return rows


def table(parts: Summary, heading: str) -> list[dict[str, str]]:
    """A row for each attribute or subset in `parts`."""
    return [
        {
            heading: name,
            "Responses": f"{part['scored']:,}",
            "Spearman": estimate(part, "spearman"),
            "Length alone": estimate(part, "spearman_of_longer"),
            "Difference": estimate(part, _over_length(part), "+.3f"),
            "Pearson": estimate(part, "pearson"),
        }
        for name, part in parts.items()
    ]
