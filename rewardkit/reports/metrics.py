"""What each key of `metrics.jsonl` and `evaluations.jsonl` means, and which of them a report plots."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Lines = Sequence[Mapping[str, Any]]

#: In the order of a report's panels.
PLOTTED = {
    "reward": "The mean score of the responses, as the reward gave it: before scaling, and before any penalty.",
    "monitor": "The mean score by --monitor, which is not trained on. A fall while the reward rises is reward hacking.",
    "kl": "The KL divergence from the reference policy, in nats for each response: the summed log-ratio of its tokens. "
    "Under --top-p, --top-k or --eval-temperature it is that log-ratio alone, and not an unbiased estimate. "
    "In KTO, the estimate that the loss uses as its baseline.",
    "pass@1": "The fraction of responses that pass, for a reward of 0 or 1.",
    "length": "The mean number of tokens that the policy wrote in a response.",
    "loss": "The method's loss, as a mean. For Bradley-Terry and DPO, -log sigmoid(margin), so guessing gives 0.693. "
    "A policy-gradient loss stays near 0 and says little about progress. "
    "In regression, the squared error in standard deviations of the ratings, so guessing the mean gives 1.",
    "accuracy": "The fraction of pairs in which the chosen response gets the higher reward (for a policy, the "
    "implicit reward). A tie earns half. In training on binary feedback or steps, the fraction of labels matched.",
    "auc": "The probability that a desirable response gets a higher reward than an undesirable one. 0.5 is chance.",
    "spearman": "The rank correlation of the scores with the ratings; with several attributes, its mean. 0 is chance.",
    "mae": "The mean absolute error of the scores, in the ratings' units.",
    "first_error_f1": "The harmonic mean of errors_found and clean_passed, as in ProcessBench.",
    "step_auc": "The probability that a right step gets a higher score than a wrong one.",
    "value_rmse": "The root mean squared error of a value model's step values, against their targets.",
    "reward_gap": "The margin: the implicit reward of the chosen response less that of the rejected, beta included.",
    "chosen_log_ratio": "log policy - log reference of the chosen response. Below 0, it has become less likely.",
    "value_loss": "The critic's loss against the returns, for each token.",
    "reward_model/agreement": "The fraction of a step's new labels, ties aside, with which the reward agreed before it "
    "trained on them. Near 0.5, it no longer tells the policy's responses apart as --labeler does.",
    "entropy": "The mean negative log-prob of a sampled token, in nats. Near 0, the policy no longer explores. "
    "Under --top-p or --top-k, that among the tokens which they keep.",
    "cut_off": "The fraction of responses that were truncated in sampling, as at --max-new-tokens.",
    "repetition": "The mean fraction of a response that repeats its own earlier words, over a window of steps.",
    "diversity": "The fraction of words that differ between responses to two prompts, over a window of steps.",
    "phrase": "The largest gain since the start in the fraction of responses that hold one phrase.",
    "disagreement": "The reward's mean uncertainty (its scores' std): the spread among an ensemble's members, or for "
    "one model how far the responses lie from its training data.",
    "suspicion": "The points of the monitor's signs of reward hacking, over a window of steps. Its alarm sounds at 1.",
    "turns": "The mean number of the policy's turns in an episode.",
    "tool_calls": "The mean number of tool calls in an episode.",
    "tool_errors": "The mean number of tool calls in an episode that got an error.",
    "ending/truncated": "The fraction of episodes that ran out of turns or tokens.",
    "ending/policy_error": "The fraction of episodes whose last tool call was faulty, or made the environment raise.",
    "ending/failed": "The fraction of episodes that failed in the infrastructure, and so have no score.",
    "length_correlation": "The correlation of the reward with the length of the response.",
    "clipped": "The fraction of tokens (in P3O, of pairs) whose update was clipped.",
    "staleness": "How many steps old the responses are, on average.",
    "stale_gap": "The mean absolute difference between a token's log-prob under the sampler and under the old policy.",
    "engine_gap": "The sampler/trainer log-prob mismatch: the mean absolute difference for a token, at equal weights.",
    "grad_norm": "The norm of the gradient, before it is clipped.",
    "learning_rate": "The learning rate, after warm-up and the schedule.",
}
ONLY_LOGGED = {
    "step": "The number of batches trained on. An evaluation at step 0 is of the starting model.",
    "stage": "The member or stage that took the step.",
    "seconds": "The time that the step took, with sampling and scoring, but not evaluation or saving.",
    "kl_k3": "The same KL by the k3 estimator, which is never negative.",
    "beta": "The weight of the KL term at this step.",
    "failed": "The number of responses that got no score.",
    "penalised": "The number of unscored responses that got the lowest reward, as they may have caused the failure.",
    "monitor_failed": "The number of responses that --monitor could not score.",
    "equal_groups": "The number of zero-variance groups, in which every response got the same reward.",
    "units": "The number of training samples (responses, pairs or groups) that the step gave.",
    "refill_prompts": "The number of further prompts that were sampled to replace zero-variance groups.",
    "too_long": "The number of hints, retries and derived tasks that were left out, as they did not fit max_length.",
    "reward_model/labels": "The number of pairs that --labeler has been asked about so far.",
    "step_reward": "The mean sum of a response's step rewards.",
    "spans": "The mean number of spans, such as steps, that the reward scored in a response.",
    "policy_loss": "PPO's clipped loss for each token, without the critic's.",
    "ratio": "The mean ratio of a token's probability under the policy to that under the old policy.",
    "ending/finished": "The fraction of episodes that finished.",
    "staleness_max": "How many steps old the oldest response is.",
    "engine_gap_max": "The largest sampler/trainer log-prob mismatch of any token.",
    "importance_capped": "The fraction of tokens whose importance weight was above the cap.",
    "load_balance": "The load-balancing loss of a mixture of experts. With equal loads, it is the experts per token.",
    "length_head_correlation": "The correlation of the length head, which the saved model drops, with the length.",
    "left_out": "The number of examples left out of the step, as the peer model gave them the lowest margins.",
    "score_loss": "The part of the loss that comes from the scores.",
    "critique_loss": "The part of the loss that comes from the critiques' tokens, before its weight.",
    "critique_tokens": "The mean number of tokens in the model's own critiques.",
    "critiques_cut_off": "The fraction of the model's own critiques that were truncated.",
    "pearson": "The linear correlation of the scores with the ratings; with several attributes, its mean.",
    "rmse": "The root mean squared error of the scores, in the ratings' units.",
    "errors_found": "The fraction of faulty solutions whose first error was found.",
    "clean_passed": "The fraction of solutions with no error in which none was found.",
}
MEANINGS = PLOTTED | ONLY_LOGGED
#: Keys that qualify another. In a meaning, {0} is that key.
_QUALIFIERS = {
    r"(.+)_interval": "The 95% interval of {0}.",
    r"(.+)_of_longer": "The {0} of always preferring the longer response.",
    r"(.+)_rows": "The number of pairs or responses behind {0}.",
}
#: Families of keys. In a meaning, {0} is the part that varies.
_FAMILIES = {
    r"reward/(.+)": "The mean of the reward's part `{0}`, over the responses that have it.",
    r"pass@(\d+)": "The estimated probability that at least one of {0} responses to a prompt passes.",
    r"spearman/(.+)": "The rank correlation of the part `{0}` with its ratings.",
    r"mae/(.+)": "The mean absolute error of the part `{0}`, in its ratings' units.",
    r"rmse/(.+)": "The root mean squared error of the part `{0}`, in its ratings' units.",
    r"no_critique/(.+)": "The {0} when the model scores with no critique.",
    r"reference_critique/(.+)": "The {0} when the model scores with the data's critiques.",
    r"(guided|discarded|task/.+)/responses": "The number of `{0}` responses: guided ones had a hint or a critique in "
    "context, discarded ones are retries that were not kept, and a task was derived from an earlier rollout.",
    r"(guided|discarded|task/.+)/reward": "The mean score of the `{0}` responses, which `reward` leaves out.",
    r"(guided|discarded|task/.+)/failed": "The number of `{0}` responses that got no score.",
    r"(\w+)/loss": "The loss of `{0}`, which is trained beside the policy.",
    r"(\w+)/grad_norm": "The norm of the gradient of `{0}`, before it is clipped.",
}
_OF_A_SET = re.compile(r"sets/([^/]+)/(.+)")
UNKNOWN = "Logged by a plug-in."


def meaning(key: str) -> str:
    if key in MEANINGS:
        return MEANINGS[key]
    if match := _OF_A_SET.fullmatch(key):
        return f"The {match[2]} on the evaluation set `{match[1]}` alone."
    for pattern, text in (_FAMILIES | _QUALIFIERS).items():
        if match := re.fullmatch(pattern, key):
            return text.format(match[1])
    return UNKNOWN


def evaluation_sets(*lines: Mapping[str, Any]) -> list[str]:
    return list({match[1]: None for line in lines for key in line if (match := _OF_A_SET.fullmatch(key))})


def of_set(line: Mapping[str, Any], name: str) -> dict[str, Any]:
    """One evaluation set's figures, under the keys that the pooled ones have."""
    prefix = f"sets/{name}/"
    figures = {key.removeprefix(prefix): value for key, value in line.items() if key.startswith(prefix)}
    return {"step": line.get("step"), **figures}


def is_qualifier(key: str) -> bool:
    return not re.match(r"(sets/[^/]+/)?(reward|spearman|mae|rmse)/", key) and any(
        re.fullmatch(pattern, key) for pattern in _QUALIFIERS
    )


def logged_keys(*logs: Lines) -> list[str]:
    """The keys that hold a number in some line: ours in the order of `MEANINGS`, and then the rest."""
    found = {key: None for log in logs for line in log for key, value in line.items() if isinstance(value, int | float)}
    ordered = [key for key in MEANINGS if key in found] + [key for key in found if key not in MEANINGS]
    return [key for key in ordered if key != "step" and not is_qualifier(key)]


def plotted_keys(*logs: Lines) -> list[str]:
    return [key for key, text in glossary(logged_keys(*logs)) if key in PLOTTED or text == UNKNOWN]


def glossary(keys: Iterable[str]) -> list[tuple[str, str]]:
    """An evaluation set's keys mean what the pooled ones do."""
    pooled = dict.fromkeys(match[2] if (match := _OF_A_SET.fullmatch(key)) else key for key in keys)
    return [(key, meaning(key)) for key in pooled]


def with_readings(log: Lines, readings: Lines, split: str) -> Lines:
    """The log, and then those of the monitor's signals that no step logs. A single reading shows no trend."""
    own = ("step", "repetition", "diversity", "phrase", "disagreement", "suspicion")
    lines = [{key: reading.get(key) for key in own} for reading in readings if reading["split"] == split]
    return [*log, *lines] if len(lines) > 1 else log
