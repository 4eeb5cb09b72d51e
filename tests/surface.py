"""The public surface, a line for each thing that a program can rely on. As a script, it adds new ones to the record."""

import importlib
import inspect
from pathlib import Path
from typing import Literal, get_args, get_origin

import click

import rewardkit as rk
from rewardkit.cli.commands import every_command
from rewardkit.core.loading.specs import SPEC_TYPES, reward_builder
from rewardkit.serving.app import Service
from rewardkit.serving.settings import ServeSettings

RECORD = Path(__file__).with_name("surface.txt")
MODULES = (
    "rewardkit",
    "rewardkit.extend",
    *(f"rewardkit.integrations.{name}" for name in ("trl", "verl", "openrlhf", "evaluate")),
)

DOCUMENTED = {
    "Pair": "chosen_logps rejected_logps ref_chosen_logps ref_rejected_logps chosen_length rejected_length "
    "reward_margin chosen_log_ratio rejected_log_ratio margin",
    "Tokens": "logprobs old_logprobs ref_logprobs advantages ratio is_guided",
    "Group": "rewards trajectories batch_rewards task prompt has_variance",
    "Trajectory": "reward score response length finished token_ids loss_mask turns old_logprobs ref_logprobs kl "
    "is_guided sample span_rewards",
    "PolicyGradient": "training_samples policy_sample",
    "OnlineAlgorithm": "step_prompts hinted_prompts retry_prompts kept_retries derive_tasks progress stream random",
    "OnlineDpo": "preferences training_samples",
    "OnlinePro": "training_samples",
    "PairSample": "of trajectories probabilities example",
    "DpoRoundSettings": "learns_from_data",
    "Task": "kind prompt reference",
    "TaskKind": "per_step reward",
    "Sampler": "encode respond score has_chat_template from_data policy reference",
    "EncodedRow": "row example",
    "Learner": "training_samples compute_loss count observe is_due trains_alone minibatch_count learning_rate "
    "state_dict load_state_dict stream random log build_reward moves_reward network",
    "RewardModelLearner": "preference logits",
    "OfflineAlgorithm": "select sample_losses logps ref_logps count",
    "OfflineSettings": "uses_reference validate_row",
    "ValueAlgorithm": "response_loss",
    "ValuedResponse": "row step_ends values logprobs kl ref_logprobs",
    "ValueSettings": "values_are_probabilities",
    "Grpo": "prepare_step steps advantages last_tokens read_logprobs logprobs compute_loss count is_idle "
    "state_dict load_state_dict",
    "LanguageModelLearner": "model has_reference sampling logprobs reread copy_policy manifest",
    "StepVerifier": "verify",
    "Distill": "token_losses",
    "DistillSettings": "teachers",
    "MaskModel": "kept_tokens model copy_policy begin_step",
    "SearchNode": "parent children rollouts path depth text step response tokens prior samples ended finished score "
    "step_scores outcome correct estimate visits total value",
    "SearchTree": "row root nodes leaves tokens separator record step_pair value_targets step_pairs prefixes",
    "Benchmark": "case",
    "Candidates": "rows generate drop verify pass_rate",
    "BradleyTerryTrainer": "pair_loss",
    "EpisodePolicy": "chat sample",
}


def has_member(owner, name):
    return hasattr(owner, name) or name in inspect.get_annotations(owner)


def choices(annotation):
    inner = get_args(annotation)
    return list(inner) if get_origin(annotation) is Literal else [it for kind in inner for it in choices(kind)]


def arguments(function):
    for place, it in enumerate(inspect.signature(inspect.unwrap(function)).parameters.values()):
        if it.kind not in (it.VAR_KEYWORD, it.VAR_POSITIONAL) and it.name != "self":
            yield it.name
            yield from [f"{it.name}@{place}"] * (it.kind != it.KEYWORD_ONLY)
            yield from [f"{it.name}?"] * (it.default is not it.empty)


def of_python():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            found = getattr(module, name)
            owner = f"python {module.__name__}.{name}"
            if not inspect.isclass(found):
                yield owner, arguments(found) if callable(found) else []
                continue
            if module.__name__ == "rewardkit.extend":  # of these, only what the docs show is public
                yield owner, [item for item in DOCUMENTED.get(name, "").split() if has_member(found, item)]
                continue
            ours = [it for it in found.__mro__ if it.__module__.startswith("rewardkit")]
            members = {key for it in ours for key in (*vars(it), *inspect.get_annotations(it)) if key[0] != "_"}
            yield owner, [*members, *(f"<{it.__name__}" for it in ours[1:] if it.__name__ in rk.__all__)]
            for key in (*members, "__call__", *["__init__"] * (rk.Result not in ours)):
                if inspect.isfunction(method := getattr(found, key, None)) and any(key in vars(it) for it in ours):
                    yield f"{owner}.{key}", arguments(method)


def of_commands():
    for name, command in every_command():
        places = [it for it in command.params if isinstance(it, click.Argument)]
        flags = [it for it in command.params if it not in places]
        listed = [(it.opts[0], it.metavar[1:-1].split(",")) for it in flags if (it.metavar or "").startswith("{")]
        yield f"command {name}", [f"{it.name}@{place}" for place, it in enumerate(places)]
        yield f"command {name}", [flag for it in flags for flag in it.opts]
        yield f"command {name}", [f"{flag}={choice}" for flag, own in listed for choice in own]


def of_specs():
    for kind in SPEC_TYPES.built_in:
        spec = SPEC_TYPES[kind]
        fields = {it.alias or name: it for name, it in spec.model_fields.items()}
        yield f"spec {kind}", [*fields, *(f"{name}={it}" for name in fields for it in choices(fields[name].annotation))]


def of_routes():
    service = Service(reward_builder("length"), ServeSettings(reward="length"), "")
    yield (
        "routes",
        [f"{method}{route.path}" for route in service.api().routes for method in route.methods],
    )
    yield from ((f"route {path}", keys) for path, (_, keys) in service.posts.items())


def current():
    found = {}
    for owner, items in (*of_python(), *of_commands(), *of_specs(), *of_routes()):
        found.setdefault(owner, set()).update(items)
    return found


def recorded():
    lines = [line.partition(":") for line in RECORD.read_text().splitlines() if not line.startswith("#")]
    return {owner: set(items.split()) for owner, _, items in lines}


def lacking(surface, other):
    """What `other` has, and `surface` has not."""
    return [owner for owner in other if owner not in surface] + [
        f"{owner}: {item}" for owner in other if owner in surface for item in sorted(other[owner] - surface[owner])
    ]


if __name__ == "__main__":
    now = current()
    then = recorded() if RECORD.exists() else {}
    lines = [" ".join([f"{it}:", *sorted(now.get(it, set()) | then.get(it, set()))]) for it in sorted(now | then)]
    key = "# Nothing may leave this file. name@2 is an argument's place, name? is optional, <Name is a base class."
    RECORD.write_text("\n".join([key, *lines, ""]))
