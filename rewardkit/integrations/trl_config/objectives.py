"""The rules for losses, advantages, rewards and sampling."""

from importlib.util import find_spec
from typing import Any

from rewardkit.integrations.trl_config.config import Refusal, Rule, TrlConfig, Values, as_list, by_name
from rewardkit.integrations.trl_config.steps import processes, updates

_PAIR_LOSSES = {
    "sigmoid": "dpo",
    "hinge": "hinge",
    "ipo": "ipo",
    "robust": "rdpo",
    "apo_zero": "apo",
    "apo_down": "apo",
}
_AVERAGING = {"grpo": "sequence", "dapo": "tokens", "bnpo": "tokens", "dr_grpo": "fixed"}
_ADVANTAGES = {"group": "group-std", True: "group-std", "batch": "batch-std", "none": "group-mean", False: "group-mean"}
_OWN_LOSS = "Any other can be a function of your own, for --loss."
#: What TRL adds to a standard deviation before it divides.
ADVANTAGE_EPSILON = 1e-4
#: The names that the scripts of TRL and of open-r1 know.
_NAMED_REWARDS = {
    **{name: f"trl.rewards:{name}" for name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")},
    "accuracy": "trl.rewards:accuracy_reward",
    "format": "rewardkit.integrations.trl_config.open_r1:layout",
    "tag_count": "rewardkit.integrations.trl_config.open_r1:tag_count",
}


def loss(config: TrlConfig) -> Values:
    if config.trainer == "sft":
        config.word("loss_type", dict.fromkeys(("nll", "chunked_nll")))
    if config.trainer == "kto":
        config.word("loss_type", {"kto": None})
    if config.trainer != "dpo":
        return {}
    name = config.word("loss_type", _PAIR_LOSSES, f"`align rpo` adds the SFT loss. {_OWN_LOSS}")
    if as_list(config["loss_weights"]) not in ([], [1]):
        raise Refusal("loss_weights", _OWN_LOSS)
    if name == "dpo" and config["label_smoothing"]:
        raise Refusal("label_smoothing", "TRL 1.20 ignores it with sigmoid. Remove it, or use `align cdpo`.")
    options = {
        "rdpo": {"flip_rate": config["label_smoothing"]},
        "apo": {"variant": as_list(config["loss_type"])[0].removeprefix("apo_")},
    }
    return {"loss": name} | ({"loss_options": options[name]} if name in options else {})


def reference_cache(config: TrlConfig) -> Values:
    """It changes no result, so the run does without."""
    if config.switch("precompute_ref_log_probs"):
        config.notes.append("the reference's log-probs are not computed ahead: for that, give --reference-cache DIR")
    return {}


def averaging(config: TrlConfig) -> Values:
    if config.trainer != "grpo":
        return {}
    name = config.word("loss_type", _AVERAGING, _OWN_LOSS)
    if as_list(config["loss_type"]) == ["bnpo"] and config["gradient_accumulation_steps"] * processes(config) > 1:
        raise Refusal("loss_type", "Its result depends on how a step is cut into micro-batches. Use dapo.")
    return {"averaging": name}


def advantage(config: TrlConfig) -> Values:
    name = config.word("scale_rewards", _ADVANTAGES)
    return {"advantage": name} | ({} if name == "group-mean" else {"advantage_options": {"epsilon": ADVANTAGE_EPSILON}})


def scale_rewards(config: TrlConfig) -> Values:
    """TRL keeps no running scale."""
    return {"scale_rewards": False} if config.is_online else {}


def clip(config: TrlConfig) -> Values:
    """With one update in a step every ratio is 1, here and in TRL."""
    return {"clip": config["epsilon"]} if updates(config) > 1 else {}


def clip_high(config: TrlConfig) -> Values:
    return {"clip_high": config["epsilon_high"]} if updates(config) > 1 and config["epsilon_high"] else {}


def ratio(config: TrlConfig) -> Values:
    level = config.word("importance_sampling_level", {"token": "token", "sequence": "sequence"})
    return {"ratio": level} if updates(config) > 1 else {}


def kl_term(config: TrlConfig) -> Values:
    if not float(config.setting("beta")):
        return {}
    return {"kl_term": "weighted-k3" if config.switch("use_bias_correction_kl") else "k3"}


def max_new_tokens(config: TrlConfig) -> Values:
    """TRL's ORPO reads it only for an encoder-decoder. A null leaves the limit to us."""
    limit = config["max_completion_length"]
    return {"max_new_tokens": limit} if config.is_online and config.given.get("max_completion_length", limit) else {}


def max_turns(config: TrlConfig) -> Values:
    calls = config["max_tool_calling_iterations"]
    return {"max_turns": calls + 1} if calls and config.flags.keys() & {"tools", "environment"} else {}


def eval_samples(config: TrlConfig) -> Values:
    count = config["num_generations_eval"]
    return {"eval_samples": count} if count and config.setting("eval_every") else {}


def generator(config: TrlConfig) -> Values:
    if not config.switch("use_vllm"):
        return {}
    return {"generator": config.word("vllm_mode", {"colocate": "vllm", "server": "vllm-server"})}


def base_url(config: TrlConfig) -> Values:
    if config.setting("generator") != "vllm-server":
        return {}
    config.notes.append("the server must be started by `vllm serve`, and not by `trl vllm-serve`")
    address = config["vllm_server_base_url"] or f"http://{config['vllm_server_host']}:{config['vllm_server_port']}"
    return {"base_url": address}


def vllm_memory_share(config: TrlConfig) -> Values:
    fraction = config["vllm_gpu_memory_utilization"]
    return {"vllm_memory_share": fraction} if fraction and config.setting("generator") == "vllm" else {}


def vllm_tensor_parallel(config: TrlConfig) -> Values:
    size = config["vllm_tensor_parallel_size"]
    return {"vllm_tensor_parallel": size} if config.setting("generator") == "vllm" else {}


def importance_cap(config: TrlConfig) -> Values:
    if config.setting("generator", "local") == "local":
        return {}
    cure = "Each token's weight is always applied, and cut to --importance-cap."
    if not config.switch("vllm_importance_sampling_correction"):
        raise Refusal("vllm_importance_sampling_correction", cure)
    if config["vllm_importance_sampling_mode"] not in ("token_truncate", "sequence_mask"):
        raise Refusal("vllm_importance_sampling_mode", cure)
    if config["vllm_importance_sampling_mode"] == "sequence_mask":  # TRL's default, which a config object spells out
        config.notes.append("vLLM's mismatch is corrected as by token_truncate, where TRL's default is sequence_mask")
    return {"importance_cap": config["vllm_importance_sampling_cap"] or config["vllm_importance_sampling_clip_max"]}


def reward(config: TrlConfig) -> Values:
    """A flag takes the place of the file's functions and their weights. Weights alone are for the flag's functions."""
    if "reward" not in config.flags:
        members = as_list(config["reward_model_name_or_path"]) + list(map(_function, as_list(config["reward_funcs"])))
    elif config["reward_weights"] and not (config["reward_funcs"] or config["reward_model_name_or_path"]):
        members = as_list(config.flags["reward"])
    else:
        return {}
    if len(members) == 1 and not config["reward_weights"]:
        return {"reward": members[0]}
    return {"reward": {"type": "sum", "members": members, "weights": config["reward_weights"]}} if members else {}


def _function(name: Any) -> Any:
    if not isinstance(name, str) or ":" in name:
        return name
    if name in _NAMED_REWARDS:
        if _NAMED_REWARDS[name].startswith("trl.") and find_spec("trl") is None:
            raise Refusal("reward_funcs", f"`{name}` is TRL's own function. Install rewardkit[trl], or give --reward.")
        return _NAMED_REWARDS[name]
    if "." not in name:
        raise Refusal("reward_funcs", f"`{name}` is made by a script. Write module.function, or give --reward.")
    return ":".join(name.rsplit(".", 1))


RULES = by_name(
    Rule(loss, also_finds=["loss_options"]),
    reference_cache,
    averaging,
    advantage,
    scale_rewards,
    clip,
    clip_high,
    ratio,
    kl_term,
    max_new_tokens,
    max_turns,
    generator,
    base_url,
    vllm_memory_share,
    vllm_tensor_parallel,
    importance_cap,
    Rule(reward, extends_flags=True),
)
LATE_RULES = by_name(eval_samples)
