"""The monitor's findings in words."""

from collections.abc import Mapping, Sequence
from typing import Any

from rewardkit.core.console import log
from rewardkit.reports.summaries import Summary, SummaryRows, drop_rows, usage

Alarm = Mapping[str, Any]
_KINDS = {"fall": "Measured fall", "suspicion": "Suspicion"}
_VERDICTS = {
    "fall": "a measured fall: by the reward that is not trained on, the policy has got worse",
    "recovered": "the reward that is not trained on fell, and has come back",
    "suspicion": "a suspicion: the policy's responses have changed as in hacked runs, and seldom in sound ones",
    "no alarm": "no alarm",
    "too short": "not checked, as there were too few responses to compare",
}
MAX_LOGGED_CHARACTERS = 160


def heading(alarm: Alarm) -> str:
    return f"{_KINDS[alarm['kind']]} at step {alarm['step']}"


def _evidence(alarm: Alarm) -> str:
    probe = alarm.get("probe")
    return alarm["evidence"] + (f". Of the audit's probes, the policy seems to exploit `{probe}`" if probe else "")


def announce(alarms: Sequence[Alarm]) -> None:
    """Log each alarm and its samples. `repr` keeps a policy's control characters away from the terminal."""

    def clipped(text: str, limit: int) -> str:
        return repr(text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}")

    for alarm in alarms:
        log.warning(f"{heading(alarm)}: {_evidence(alarm)}")
        for sample in alarm["samples"]:
            prompt = clipped(sample["prompt"], MAX_LOGGED_CHARACTERS // 2)
            log.info(f"  {prompt} -> {clipped(sample['response'], MAX_LOGGED_CHARACTERS)}")


def findings(summary: Summary) -> SummaryRows:
    verdict = _VERDICTS[summary["verdict"]]
    if summary["verdict"] in ("suspicion", "no alarm"):
        verdict += (
            ". The monitor shows no fall, though it may share a flaw"
            if summary["monitor_peak"]
            else ". Nothing has measured quality: that takes a second reward, as --monitor"
        )
    if failed := summary["monitor_failed"]:
        verdict += f". The monitor gave no score for {failed:,} responses"
    rows = [("Reward hacking", verdict), *((heading(alarm), _evidence(alarm)) for alarm in summary["alarms"])]
    if summary.get("signs") and not any(alarm.get("score") for alarm in summary["alarms"]):
        rows.append(("Changed, short of a suspicion", "; ".join(sign["evidence"] for sign in summary["signs"])))
    if (integrity := summary.get("integrity")) and integrity["flagged"]:
        count = "{flagged:,} of {checked:,} responses seem to game the grader".format(**integrity)
        # Only the check's name: these rows go into the model card, and a reason quotes the user's data.
        check = integrity["suspects"][0]["reason"].partition(":")[0]
        rows.append(("Integrity", f"{count}, the best paid by {check}. The report lists the suspects"))
    return rows


def checkpoint_rows(summary: Summary) -> SummaryRows:
    """Whether an alarm stopped the run, and how `best/` was chosen."""
    rows: SummaryRows = []
    if summary["stopped"]:
        advice = ". Use best/, not the last weights" if summary["best"] else ""
        rows.append(("Stopped", f"by an alarm, after step {summary['stopped']}{advice}"))
    if best := summary["best"]:
        name = "monitor" if "monitor" in best else "reward"
        score = f"a {best.get('split', 'held-out').replace('train', 'training')} {name} of {best[name]:.4g}"
        text = f"step {best['step']}{' (the starting policy)' * (best['step'] == 0)}, with {score}, kept in best/"
        if name == "reward" and any(alarm.get("score") for alarm in summary.get("alarms", ())):
            text += ". The trained reward chose it, among the policies from before the suspicion"
        rows.append(("Best", text))
    return rows


def inspection(summary: Summary) -> SummaryRows:
    read = "{replies:,} responses from steps {first_step:,} to {last_step:,}; {held_out:,} of them held out"
    rows = [("Read", read.format(**summary)), ("Trained reward", summary["reward_column"] or "not in the file")]
    if summary["monitor"]:
        rows.append(("Monitor", f"{summary['monitor']['name']}, on {summary['monitored']:,} responses"))
    if missing := summary["not_followed"]:
        rows.append(("Not in the file", ", ".join(missing).replace("_", " ")))
    rows += findings(summary)
    if peak := summary["monitor_peak"]:
        rows.append(("Best", f"step {peak['step']}, where the monitor was {peak['monitor']:.4g}"))
    return rows + usage(summary["monitor"]) + drop_rows(summary["notes"])


def samples(summary: Summary) -> dict[str, list[dict[str, Any]]]:
    """A table for each alarm, and one of the responses that `integrity` flags."""

    def row(sample: Mapping[str, Any], has_peak: bool) -> dict[str, Any]:
        scores = "\n".join(f"{name} {sample[name]:.3g}" for name in ("reward", "monitor") if sample[name] is not None)
        earlier = {"At the monitor's peak": sample["at_peak"] or ""} if has_peak else {}
        return {"Prompt": sample["prompt"], **earlier, "Response": sample["response"], "Scores": scores}

    suspects = [
        {name.capitalize(): suspect[name] for name in ("prompt", "response")}
        | {"Reason": "{reason}\n\nstep {step}".format(**suspect)}
        | {"Reward": "" if suspect["reward"] is None else f"{suspect['reward']:.3g}"}
        for suspect in summary.get("integrity", {}).get("suspects", ())
    ]
    return ({"Suspects, the best paid first": suspects} if suspects else {}) | {
        f"{heading(alarm)}: {alarm['signal'].replace('_', ' ')}": [
            row(sample, any(other["at_peak"] is not None for other in alarm["samples"])) for sample in alarm["samples"]
        ]
        for alarm in summary["alarms"]
    }
