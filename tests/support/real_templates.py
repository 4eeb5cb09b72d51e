"""The chat templates that TRL ships, each on a byte-level tokenizer that has its control tokens."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import tiny
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))
ORIGINALS = [name for name in NAMES if not name.endswith("_training")]
BAR = "\N{FULLWIDTH VERTICAL LINE}"
_CONTROL = re.compile(
    rf"<\|[\w\"]+\|?>|<\w+\|>|<{BAR}[^<>{BAR} ]+{BAR}>|<(?:start|end)_of_\w+>|</assistant>|\[/?[A-Z_]{{4,}}\]"
)
# As in Qwen3 and GLM, these are tokens of their own and not special ones.
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")


def source(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


@cache
def tokenizer(name):
    """It declares only `</s>` as a stop, so every other must be found in the template."""
    template = source(name)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {piece: place for place, piece in enumerate([*alphabet, "ĊĊ"])}
    inner = Tokenizer(models.BPE(vocabulary, [("Ċ", "Ċ")]))  # a blank line is one token, as in real vocabularies
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(sorted({"<s>", "</s>", "<pad>", *_CONTROL.findall(template)}))
    inner.add_tokens([tag for tag in _TAGS if tag in template])
    ends = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template, **ends)


def saved_model(name, folder, task="CausalLM", **config):
    """A tiny random model with that template."""
    tiny.model("llama", tokenizer(name), task, **{"max_position_embeddings": 2048} | config).save_pretrained(folder)
    tokenizer(name).save_pretrained(folder)
    return str(folder)
