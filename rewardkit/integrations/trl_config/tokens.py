"""The rules for how rows become tokens. TRL decides much of that by the data's first row."""

from rewardkit.engine.settings import DEFAULT_MAX_LENGTH
from rewardkit.integrations.trl_config.config import Refusal, Rule, TrlConfig, Values, by_name
from rewardkit.preference.layouts.conversations import holds_messages
from rewardkit.preference.values.column_names import SYNONYMS, plain_name

_PAIR = ({"chosen", "rejected"}, {"prompt", "chosen", "rejected"})
_PROMPT = ({"prompt"}, {"prompt"})
#: Each trainer's layouts: the columns that mark one, and the fields of ours that TRL reads in it.
_LAYOUTS = {
    "sft": [
        ({"prompt", "completion"}, {"prompt", "response"}),
        ({"messages"}, {"messages"}),
        ({"conversations"}, {"messages"}),
    ],
    "reward": [(_PAIR[0], {*_PAIR[1], "margin"})],
    "dpo": [_PAIR],
    "orpo": [_PAIR],
    "kto": [_PAIR, ({"prompt", "completion", "label"}, {"prompt", "response", "label"})],
    "grpo": [_PROMPT],
    "rloo": [_PROMPT],
}
#: These change no token, or are read by TRL too.
_ALWAYS_READ = {"reference", "subset", "tools", "media"}
#: TRL's reward model reads plain text with the end-of-text token after it. As a template, that is saved with the model.
TEXT_AND_EOS = (
    "{% for m in messages %}{{ m.content }}{% endfor %}{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
)


def _fields(config: TrlConfig) -> set[str] | None:
    """What TRL would read of the data. None if it is in no layout of TRL's, and so is read in our way."""
    return next((fields for marks, fields in _LAYOUTS[config.trainer] if config.record.keys() >= marks), None)


def _is_bare_text(config: TrlConfig) -> bool:
    return config.trainer == "sft" and _fields(config) is None and config["dataset_text_field"] in config.record


def _is_plain_text(config: TrlConfig) -> bool:
    """TRL applies a chat template only to lists of messages."""
    if _fields(config) is None:
        return _is_bare_text(config)
    if config.is_online:
        names = ["prompt"]
    else:
        names = ["messages", "conversations"] if _fields(config) == {"messages"} else ["chosen", "completion", "prompt"]
    values = [config.record.get(name) for name in names]
    return not any(isinstance(value, list) or holds_messages(value) for value in values)


def columns(config: TrlConfig) -> Values:
    """A column that TRL passes over, such as `system` or `answers`, must not join the prompt or become a label."""
    if _is_bare_text(config):
        mapped = {"prompt": "", "response": config["dataset_text_field"]}
    elif (fields := _fields(config)) is not None:
        has_synonym = "prompt" in config.record and config.record.keys() & set(SYNONYMS["prompt"][1:])
        mapped = {"prompt": "prompt"} if has_synonym and "prompt" in fields else {}
    else:
        return {}
    read = (_fields(config) or set(mapped)) | _ALWAYS_READ
    present = set(map(plain_name, config.record))
    unread = {field: "" for field, names in SYNONYMS.items() if field not in read and present.intersection(names)}
    return {"columns": unread | mapped | config.reading.columns} if unread or mapped else {}


def check_tokens(config: TrlConfig) -> Values:
    if (path := config["chat_template_path"]) and not str(path).endswith((".jinja", ".j2")):
        raise Refusal("chat_template_path", "Save that model's template as a .jinja file. No tokens are added here.")
    if config.trainer == "sft" and (config["dataset_kwargs"] or {}).get("skip_prepare_dataset"):
        raise Refusal("dataset_kwargs", "Give the rows as text or messages, and not as token ids.")
    return {}


def chat_template_file(config: TrlConfig) -> Values:
    if config.setting("chat_template") is False or not config.source.is_decoder:
        return {}
    if not _is_plain_text(config) or config.setting("chat_template"):
        template = config["chat_template"] or config["chat_template_path"]
        return {"chat_template_file": template} if template else {}
    if config["eos_token"] not in (None, config.source.tokenizer.eos_token):
        raise Refusal(
            "eos_token", "Plain text ends with the tokenizer's own. Save a tokenizer with it, for --tokenizer."
        )
    return {"chat_template_file": TEXT_AND_EOS} if config.trainer == "reward" else {"chat_template": False}


def chat_template_kwargs(config: TrlConfig) -> Values:
    has_template = config.setting("chat_template") is not False
    return (
        {"chat_template_kwargs": config["chat_template_kwargs"]}
        if has_template and config["chat_template_kwargs"]
        else {}
    )


def trained_tokens(config: TrlConfig) -> Values:
    if config.is_online or config.flags.keys() & {"whole_text", "prompt_loss", "all_turns"}:
        return {}
    if config.trainer == "reward":
        return {} if "show_reasoning" in config.flags else {"show_reasoning": True}
    if config.trainer != "sft":
        return {"prompt_loss" if config.trainer == "orpo" else "whole_text": True}
    is_dialogue = _fields(config) == {"messages"}
    if config.switch("assistant_only_loss"):
        return {"all_turns": True} if is_dialogue else {}
    learns_prompt = (
        is_dialogue
        or _is_bare_text(config)
        or (config["completion_only_loss"] is not None and not config.switch("completion_only_loss"))
    )
    return {"prompt_loss" if learns_prompt else "whole_text": True}


def truncation(config: TrlConfig) -> Values:
    return {
        "truncation": "drop" if config.trainer == "reward" else config.word("truncation_mode", {"keep_start": "end"})
    }


def max_prompt_length(config: TrlConfig) -> Values:
    """TRL's SFT and reward trainers never had it."""
    limit = config["max_prompt_length"]
    return {"max_prompt_length": limit} if limit and config.trainer in ("dpo", "kto", "orpo") else {}


def max_length(config: TrlConfig) -> Values:
    """Online, it leaves a response its full room after the longest prompt."""
    context = config.source.context
    if config.is_online:
        prompt_tokens = config["max_prompt_length"] or DEFAULT_MAX_LENGTH
        length = config["vllm_max_model_length"] or prompt_tokens + int(
            config.setting("max_new_tokens", DEFAULT_MAX_LENGTH)
        )
    elif config["max_length"] and config.given.get("max_length", 0) is None:
        length = context
    else:
        length = config["max_seq_length"] or config["max_length"]
    return {"max_length": min(int(length), context)}


def shuffle(config: TrlConfig) -> Values:
    """Where its sampler does not, TRL's KTO shuffles the rows once itself."""
    if config.is_online:
        return {"shuffle": config.switch("shuffle_dataset")}
    is_random = config.word("train_sampling_strategy", {"random": True, "sequential": False})
    return {
        "shuffle": is_random
        or config.trainer == "kto"
        or (config.trainer == "sft" and config.switch("shuffle_dataset"))
    }


RULES = by_name(check_tokens, truncation, max_prompt_length, shuffle)
LATE_RULES = by_name(
    Rule(columns, extends_flags=True),
    chat_template_file,
    chat_template_kwargs,
    Rule(trained_tokens, also_finds=["all_turns", "prompt_loss", "whole_text"]),
    max_length,
)
