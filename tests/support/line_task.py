"""For recipes that work on steps: a response is three lines, each 4 or 5, and is right if all are 4."""

import json
from itertools import product

import jobs
import tiny
import transformers
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel

import rewardkit as rk
from rewardkit.core.loading.imports import import_source

RIGHT = "4\n4\n4"
REWARD = "line_task:is_right"
QUIET = {"eval_fraction": 0, "save_every": 0, "shared_prefix": False}
SAMPLING = {"max_new_tokens": 8}


def is_right(sample):
    return float(sample.response_text == RIGHT)


def problems(count, start=0):
    return [{"prompt": f"Q{number}"} for number in range(start, start + count)]


def guesser(folder):
    """A policy that writes 5 a little more often than 4."""
    words = ["<eos>", "<unk>", "\n", "4", "5", "[BAD]"]
    inner = Tokenizer(WordLevel({word: n for n, word in enumerate(words)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n|\[BAD]|Q\d+|\d|Right"), "removed", invert=True)
    inner.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<eos>", unk_token="<unk>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<eos>{% endfor %}"
    responses = ["\n".join(lines) for lines in product("45", repeat=3)] + ["5\n5\n5"]
    data = [{"prompt": "Q0", "response": response} for response in responses]
    start = {"model": tiny.model("llama", tokenizer), "tokenizer": tokenizer, "batch_size": 9, "learning_rate": 0.02}
    return rk.align("sft", data=data, output=folder, epochs=60, report_samples=0, **start, **QUIET).output


def recipe(name):
    return import_source(str(jobs.RECIPE_FOLDER / f"{name}.py"))


def run(name, **flags):
    """A recipe, from its command line."""
    texts = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in flags.items()}
    recipe(name).main([f"--{key.replace('_', '-')}={text}" for key, text in texts.items()])
