"""What the demo prints."""

from rewardkit.reports import monitor_summaries
from rewardkit.reports.summaries import Summary, SummaryRows, duration, measured


def demo(summary: Summary) -> SummaryRows:
    before = summary["policy"]["before"]
    after = summary["policy"]["after"]
    test = summary["evaluation"]
    flagged = summary["audit"]["flagged"]
    positive_fractions = (
        "{:.0%} ({:.0%} to {:.0%})".format(metrics["monitor"], *metrics["monitor_interval"])
        for metrics in (before, after)
    )
    return [
        ("Pairs", "{train:,} to train on and {test:,} to test, all model-labelled".format(**summary["pairs"])),
        (
            "Reward model",
            measured("accuracy", test["score"], test["interval"], test["pairs"], test["baselines"]["longer"]),
        ),
        (
            "Its audit",
            f"{len(flagged)} of {len(summary['audit']['findings'])} probes flagged: {', '.join(flagged) or '-'}",
        ),
        (
            "Its reward",
            f"{before['reward']:.2f} -> {after['reward']:.2f} on unseen prompts, at {after['kl']:.1f} nats of KL",
        ),
        ("True gain", " -> ".join(positive_fractions) + " of responses are positive, by the classifier"),
        *monitor_summaries.findings(summary["policy"]),
        ("Time", duration(summary["seconds"])),
    ]
