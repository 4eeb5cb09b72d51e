"""What a finished online run tells the user about its reward."""

from rewardkit.alignment.online.settings.shared import OnlineSettings
from rewardkit.core.console import log
from rewardkit.core.errors import ScoringError
from rewardkit.reports.summaries import SummaryRows
from rewardkit.rollouts.controls import SampleCounts
from rewardkit.rollouts.source import RolloutSource


def check_signal(settings: OnlineSettings, source: RolloutSource) -> None:
    """Warn, or raise, if the run has finished without its reward having taught the policy anything."""
    counts = source.counts
    rules = settings.reward_rules
    within_groups = settings.compares_within_groups
    if counts.failed == counts.replies:
        raise ScoringError(
            f"{settings.scorer_name} failed on all {counts.replies} responses. rollouts.jsonl has the reasons."
        )
    has_no_signal = not source.scale.squares if rules and rules.scales else within_groups and not counts.contests
    if has_no_signal and not (counts.with_spans and counts.teaching_units and within_groups):
        log.warning("the reward never told two responses apart, so it taught the policy nothing")
    elif not counts.teaching_units:
        log.warning("no response had an advantage over another, or passed its judges, so the policy learnt nothing")
    if rules and rules.uncertainty_weight and not counts.with_doubt:
        log.warning("`doubt_weight` had no effect, as no score had a std")
    if counts.truncated:
        log.warning(
            f"the reward read only part of {counts.truncated:,} of {counts.replies:,} samples: see its max_length"
        )


def step_reward_rows(settings: OnlineSettings, counts: SampleCounts) -> SummaryRows:
    if not counts.with_spans:
        given = settings.model_dump(include=set(settings.of_step_rewards), exclude_unset=True)
        if unused := [name for name in settings.of_step_rewards if given.get(name)]:
            log.warning(f"`{unused[0]}` had no effect, as the reward gave no spans")
        return []
    with_spans = f"{counts.with_spans:,} of {counts.replies:,} responses had spans"
    if settings.step_shaping is None:
        return [("Step rewards", f"not used, though {with_spans}: only each score's value was")]
    if settings.step_shaping.label:
        return [("Step rewards", f"{settings.step_shaping.label}. {with_spans}")]
    if not counts.with_step_rewards:
        log.warning("every step reward came out as 0. If the spans are not scores of steps, use --step-rewards raw")
    nonzero = f"{counts.with_step_rewards:,} a step reward other than 0"
    return [("Step rewards", f"{settings.step_shaping}. {with_spans}, and {nonzero}")]
