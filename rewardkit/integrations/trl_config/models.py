"""The rules for the model that a run starts from, and for where its result goes."""

from pathlib import Path

from rewardkit.integrations.trl_config.config import Refusal, TrlConfig, Values, as_list, by_name

_HARMLESS_INIT_KWARGS = {"revision", "trust_remote_code", "dtype", "torch_dtype", "attn_implementation", "use_cache"}
TRACKERS = ("wandb", "tensorboard")


def _init_kwargs(config: TrlConfig) -> Values:
    return dict(config["model_init_kwargs"] or {})


def revision(config: TrlConfig) -> Values:
    """A revision belongs to the config's own model, and not to one that a flag gives."""
    name = _init_kwargs(config).get("revision") or config["model_revision"]
    is_own_model = config.setting("model") == config.given.get("model_name_or_path", config.setting("model"))
    return {"revision": name} if name not in (None, "main") and is_own_model else {}


def trust_remote_code(config: TrlConfig) -> Values:
    is_trusted = config.switch("trust_remote_code") or _init_kwargs(config).get("trust_remote_code") is True
    return {"trust_remote_code": True} if is_trusted else {}


def precision(config: TrlConfig) -> Values:
    """TRL's default is bf16, which `auto` is on a GPU."""
    if config.switch("fp16"):
        raise Refusal("fp16", "Give --precision bf16 or fp32.")
    if config["bf16"] is None:
        return {}
    is_bf16 = config.switch("bf16") or "bfloat16" in (config["dtype"], config["torch_dtype"])
    return {"precision": "bf16" if is_bf16 else "fp32"}


def activation_checkpointing(config: TrlConfig) -> Values:
    is_on = config.switch("activation_checkpointing") or config.switch("gradient_checkpointing")
    return {"activation_checkpointing": True} if is_on else {}


def strategy(config: TrlConfig) -> Values:
    if config["deepspeed"]:
        raise Refusal("deepspeed", "Its file may set an optimiser of its own. Give --strategy zero2 or zero3.")
    return {}


def lora_rank(config: TrlConfig) -> Values:
    return {"lora_rank": config["lora_r"]} if config.switch("use_peft") else {}


def lora_alpha(config: TrlConfig) -> Values:
    return {"lora_alpha": config["lora_alpha"]} if config.setting("lora_rank") else {}


def lora_dropout(config: TrlConfig) -> Values:
    """TRL's `disable_dropout` also turns off that of the adapters."""
    if not config.setting("lora_rank") or config.switch("disable_dropout") or not config["lora_dropout"]:
        return {}
    if not config.is_online:
        return {"lora_dropout": config["lora_dropout"]}
    if "lora_dropout" in config.given:
        raise Refusal("lora_dropout", "Dropout would make a response's old and new log-probs differ. Set it to 0.")
    config.notes.append("LoRA has no dropout here, where TRL's default is 0.05")
    return {}


def lora_targets(config: TrlConfig) -> Values:
    """TRL leaves the default to peft, which adapts few modules."""
    if not config.setting("lora_rank"):
        return {}
    if targets := config["lora_target_modules"]:
        return {"lora_targets": targets}
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as defaults

    if (family := config.source.config.model_type) not in defaults:
        raise Refusal("lora_target_modules", f"peft has no default for {family}. Name the modules, or all-linear.")
    return {"lora_targets": list(defaults[family])}


def load_in_4bit(config: TrlConfig) -> Values:
    return {"load_in_4bit": True} if config.switch("load_in_4bit") else {}


def router_aux_loss_coef(config: TrlConfig) -> Values:
    """TRL takes the model's own coefficient, except in the two trainers that have no such key."""
    from rewardkit.engine.training.load_balance import is_balanced_by_a_loss

    coefficient = config["router_aux_loss_coef"]
    if coefficient is None and is_balanced_by_a_loss(config.source.config):
        own = config.source.config.get_text_config().router_aux_loss_coef
        coefficient = 0.0 if config.trainer in ("reward", "orpo") else own
    return {} if coefficient is None else {"router_aux_loss_coef": coefficient}


def check_resuming(config: TrlConfig) -> Values:
    checkpoint = config["resume_from_checkpoint"]
    if isinstance(checkpoint, str) and checkpoint.lower() not in ("true", "false"):
        raise Refusal("resume_from_checkpoint", "Give its folder as --model. A run of ours resumes by itself.")
    return {}


def check_model(config: TrlConfig) -> Values:
    if _init_kwargs(config).keys() - _HARMLESS_INIT_KWARGS:
        raise Refusal("model_init_kwargs", "Load the model in Python, and pass it as `model`.")
    always_trained = {"score"} if config.trainer == "reward" else set()
    if config.setting("lora_rank") and set(as_list(config["lora_modules_to_save"])) - always_trained:
        raise Refusal("lora_modules_to_save", "Pass a PeftModel as `model`.")
    return {}


def output(config: TrlConfig) -> Values:
    return {"output": config["output_dir"]} if config["output_dir"] else {}


def track(config: TrlConfig) -> Values:
    names = [name for name in as_list(config["report_to"]) if name != "none"]
    if others := [name for name in names if name not in TRACKERS]:
        config.notes.append(f"nothing is reported to {', '.join(others)}: --track takes {' and '.join(TRACKERS)}")
    return {"track": known} if (known := [name for name in names if name in TRACKERS]) else {}


def push_to_hub(config: TrlConfig) -> Values:
    if not config.switch("push_to_hub"):
        return {}
    return {"push_to_hub": config["hub_model_id"] or Path(config.setting("output", "")).name}


RULES = by_name(
    revision,
    trust_remote_code,
    precision,
    activation_checkpointing,
    strategy,
    lora_rank,
    lora_alpha,
    lora_dropout,
    load_in_4bit,
    check_resuming,
    check_model,
    output,
    track,
    push_to_hub,
)
#: These read the model's config.
LATE_RULES = by_name(lora_targets, router_aux_loss_coef)
