"""The rules for a step: its batch, how many there are, its learning rate, and what happens between steps."""

import math
from functools import partial

from rewardkit.engine.distributed.launch import process_count
from rewardkit.engine.evaluation_sets import is_named
from rewardkit.integrations.trl_config.config import Refusal, Rule, TrlConfig, Values, by_name
from rewardkit.preference.readers.sources import sources

_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "inverse_sqrt": "inverse-sqrt",
}
_OPTIMIZERS = {
    **dict.fromkeys(("adamw_torch", "adamw_torch_fused", "adamw_hf", "paged_adamw_32bit"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit"), "adamw-8bit"),
    **{name: name for name in ("adafactor", "rmsprop", "sgd")},
}
_STRATEGIES = {"no": "no", False: "no", "steps": "steps", "epoch": "epoch"}
#: Early stopping that never stops, and so only keeps the best model.
ENDLESS_PATIENCE = 1_000_000
DEFAULT_LOGGING_STEPS = 10


def processes(config: TrlConfig) -> int:
    return int(config.flags.get("plan_processes") or process_count())


def _passes_in_a_step(config: TrlConfig) -> int:
    """TRL's forward passes on each process, for one of our steps."""
    accumulation = int(config["gradient_accumulation_steps"])
    if not config.is_online:
        return accumulation
    sampled = config["steps_per_generation"]
    if not sampled and (responses := config["generation_batch_size"]):
        sampled, rest = divmod(responses, config["per_device_train_batch_size"] * processes(config))
        if rest or not sampled:
            raise Refusal("generation_batch_size", "Make it a multiple of the per-device size times the processes.")
    sampled = sampled or accumulation
    is_on_policy = accumulation % sampled == 0 and config["num_iterations"] == 1
    if sampled % accumulation and not is_on_policy:
        key = "steps_per_generation" if config["steps_per_generation"] else "generation_batch_size"
        raise Refusal(key, "Sample for a whole number of optimiser steps.")
    return max(sampled, accumulation)


def minibatches(config: TrlConfig) -> Values:
    return {"minibatches": _passes_in_a_step(config) // config["gradient_accumulation_steps"]}


def batch_size(config: TrlConfig) -> Values:
    size = int(config["per_device_train_batch_size"]) * _passes_in_a_step(config) * processes(config)
    group_size = int(config.setting("group_size", 1))
    if size % group_size:
        raise Refusal(
            "num_generations",
            f"It must divide the {size} responses of a step, on {processes(config)} process(es). "
            "Launch as many as the config was written for, or give the prompts of a step as --batch-size.",
        )
    return {"batch_size": size // group_size}


def updates(config: TrlConfig) -> int:
    """TRL counts optimiser steps, and an online step of ours may have several."""
    return int(config.setting("minibatches", 1)) * int(config.setting("update_epochs", 1))


def _our_steps(config: TrlConfig, steps: float) -> int:
    return math.ceil(steps / updates(config))


def max_steps(config: TrlConfig) -> Values:
    if updates(config) > 1:
        config.notes.append(f"a step here is {updates(config)} of TRL's optimiser steps, which share a learning rate")
    is_limited = config["max_steps"] > 0 and "epochs" not in config.flags
    return {"max_steps": _our_steps(config, config["max_steps"])} if is_limited else {}


def epochs(config: TrlConfig) -> Values:
    return {} if config.setting("max_steps") else {"epochs": config["num_train_epochs"]}


def schedule(config: TrlConfig) -> Values:
    return {"schedule": config.word("lr_scheduler_type", _SCHEDULES)}


def min_rate_ratio(config: TrlConfig) -> Values:
    options = dict(config["lr_scheduler_kwargs"] or {})
    ratio = options.pop("min_lr_rate", 0)
    if floor := options.pop("min_lr", 0):
        ratio = float(floor) / float(config.setting("learning_rate"))
    if options:
        raise Refusal("lr_scheduler_kwargs", "Only min_lr and min_lr_rate have an equivalent.")
    return {"min_rate_ratio": ratio} if ratio and config.setting("schedule") in ("cosine", "linear") else {}


def warmup(config: TrlConfig) -> Values:
    """A `warmup_steps` below 1 is a ratio. The schedule `constant` has no warm-up, whatever the keys say."""
    if config.flags.keys() & {"warmup_steps", "warmup_ratio"}:
        return {"warmup_from_zero": True}
    length = config["warmup_steps"] or config["warmup_ratio"]
    if not length or (config["lr_scheduler_type"] == "constant" and "schedule" not in config.flags):
        return {"warmup_steps": 0}
    is_ratio = length < 1 or not config["warmup_steps"]
    amount = {"warmup_ratio": length} if is_ratio else {"warmup_steps": _our_steps(config, length)}
    return amount | {"warmup_from_zero": True}


def optim(config: TrlConfig) -> Values:
    return {"optim": config.word("optim", _OPTIMIZERS)}


def _of_adam(name: str, config: TrlConfig) -> Values:
    return {name: config[name]} if config.setting("optim", "").startswith("adamw") else {}


def seed(config: TrlConfig) -> Values:
    if config["data_seed"] not in (None, config["seed"]):
        config.notes.append("`seed` orders the data, and not `data_seed`")
    return {"seed": config["seed"]}


def evaluation_strategy(config: TrlConfig) -> str:
    if "eval_data" not in config.flags and config.flags.get("eval_fraction") in (0, "0", "0.0"):
        return "no"
    return config.word("evaluation_strategy" if config["evaluation_strategy"] else "eval_strategy", _STRATEGIES)


def _interval(config: TrlConfig, steps: float) -> int:
    """An interval below 1 is a fraction of the run."""
    if steps >= 1:
        return _our_steps(config, steps)
    if not (total := config.setting("max_steps")):
        data = config.setting("data")
        rows = getattr(data, "num_rows", None)
        rows = rows if isinstance(rows, int) else sum(1 for _, records in sources(data) for _ in records)
        total = math.ceil(rows / int(config.setting("batch_size"))) * float(config.setting("epochs"))
    return math.ceil(steps * float(total))


def eval_every(config: TrlConfig) -> Values:
    if (strategy := evaluation_strategy(config)) != "steps":
        return {"eval_every": strategy} if strategy == "epoch" else {}
    steps = config["eval_steps"] or config.given.get("logging_steps") or DEFAULT_LOGGING_STEPS
    return {"eval_every": _interval(config, steps)}


def save_every(config: TrlConfig) -> Values:
    strategy = config.word("save_strategy", _STRATEGIES)
    return {
        "save_every": _interval(config, config["save_steps"])
        if strategy == "steps"
        else {"no": 0}.get(strategy, strategy)
    }


def keep_checkpoints(config: TrlConfig) -> Values:
    if str(config.setting("save_every")) == "0" or int(config.setting("members", 1)) > 1:
        return {}
    return {"keep_checkpoints": config["save_total_limit"] or "all"}


def early_stopping(config: TrlConfig) -> Values:
    return {"early_stopping": ENDLESS_PATIENCE} if config.switch("load_best_model_at_end") else {}


def early_stopping_metric(config: TrlConfig) -> Values:
    if not config.setting("early_stopping"):
        return {}
    names = {"loss": "loss", "accuracy": "accuracy", "rewards/accuracies": "accuracy", "reward": "reward"}
    names |= {f"eval_{theirs}": ours for theirs, ours in names.items()}
    sets = config.setting("eval_data") if is_named(config.setting("eval_data")) else ()
    names |= {f"eval_{name}_{theirs}": f"sets/{name}/{ours}" for name in sets for theirs, ours in names.items()}
    metric = config.word("metric_for_best_model", names | {None: "reward" if config.is_online else "loss"})
    if config["greater_is_better"] is not None:
        metric = f"{'max' if config.switch('greater_is_better') else 'min'}:{metric}"
    return {"early_stopping_metric": metric}


RULES = {
    **by_name(minibatches, batch_size, max_steps, epochs, schedule, min_rate_ratio, optim),
    **{name: Rule(partial(_of_adam, name)) for name in ("adam_beta1", "adam_beta2", "adam_epsilon")},
    **by_name(Rule(warmup, also_finds=["warmup_steps", "warmup_ratio"]), seed, early_stopping, early_stopping_metric),
}
#: These may count the rows.
LATE_RULES = by_name(eval_every, save_every, keep_checkpoints)
