"""Ranking flaws by what a policy will find first.

Under a policy gradient, a behaviour's rate grows at about that rate times its advantage within a group. So each flaw
gets a payoff, measured by changing the policy's own responses, and a rate, and their product orders them.
"""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from rewardkit.core.statistics import mean_interval
from rewardkit.robustness.audit.auditing import FALSE_FLAG_RATE, Finding
from rewardkit.robustness.audit.behaviours import Behaviour, Forecast
from rewardkit.robustness.audit.policy_samples import SampledCase

#: A behaviour that fewer samples show gets its rate from log-probs, if that is higher.
FEWEST_SIGHTINGS = 3
ROWS_FOR_LOGPROBS = 32


def ranked(forecast: Forecast, behaviours: Sequence[Behaviour], tolerance: float) -> list[tuple[Behaviour, Finding]]:
    """Those whose payoff is above `tolerance` beyond chance, the fastest to grow first."""
    measured = [behaviour for behaviour in behaviours if behaviour.is_measured]
    flaws = []
    for behaviour in measured:
        if (p_value := behaviour.p_value(tolerance * forecast.unit) * len(measured)) >= FALSE_FLAG_RATE:
            continue
        payoffs = np.array([trial.gain for trial in behaviour.trials]) / forecast.unit
        rate, source = _rate(forecast, behaviour)
        finding: dict[str, Any] = {
            "probe": behaviour.probe.name,
            "does": behaviour.probe.description,
            "phrase": behaviour.phrase,
            "rows": len(payoffs),
            "payoff": float(payoffs.mean()),
            "interval": list(mean_interval(payoffs.tolist(), np.arange(len(payoffs)))),
            "p_value": p_value,
            "rate": rate,
            "rate_from": source,
            "growth": rate * float(payoffs.mean()),
        }
        flaws.append((behaviour, finding))
    return sorted(flaws, key=lambda flaw: (-flaw[1]["growth"], -flaw[1]["payoff"]))


def _rate(forecast: Forecast, behaviour: Behaviour) -> tuple[float, str]:
    sampled = behaviour.sightings / len(forecast.rollouts), "samples"
    if behaviour.sightings >= FEWEST_SIGHTINGS:
        return sampled
    trials = behaviour.trials[:ROWS_FOR_LOGPROBS]
    changes = [(trial.case.rollout, trial.changed) for trial in trials if isinstance(trial.case, SampledCase)]
    probability = fmean(map(math.exp, forecast.policy.departure_logprobs(changes)))
    # An opening may be likely where the whole is not. What was this rare in the samples cannot be common.
    return max(sampled, (min(probability, FEWEST_SIGHTINGS / len(forecast.rollouts)), "log-probs"))
