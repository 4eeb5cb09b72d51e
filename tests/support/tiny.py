"""Tiny random models and small data, made on the spot."""

import atexit
import gc
import json
import os
import random
from functools import cache
from itertools import cycle

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers.initialization import TORCH_INIT_FUNCTIONS

from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.policy import Policy
from rewardkit.reports import monitor_plots, plots

WORDS = ["red", "blue", "cat", "dog", "runs", "sits", "the", "a", "very", "tree"]
TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}<end>\n{% endfor %}"
CHAT = TURNS + "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
ENDS_IN_EOS = CHAT.replace("<end>\n", "</s>")
SIZE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {**SIZE, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 256}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
RECURRENT = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
HYBRID = {**RECURRENT, "layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": {**GROUPED, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0, "sliding_window": 256},
    "gemma3_text": {**GROUPED, "sliding_window": 256},
    "mistral": {**GROUPED, "sliding_window": 20},
    "cohere": GROUPED,
    "mixtral": {**GROUPED, "num_local_experts": 2},
    "gpt_oss": {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 6},
    "qwen2_moe": {**GROUPED, **EXPERTS, "shared_expert_intermediate_size": 16},
    "qwen3_moe": {**GROUPED, **EXPERTS},
    "qwen3_next": {**GROUPED, **EXPERTS, **HYBRID, "shared_expert_intermediate_size": 16},
    "lfm2": {**GROUPED, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "llama4_text": {**GROUPED, "num_local_experts": 2, "intermediate_size_mlp": 48},
    "gemma4_text": {
        **GROUPED,
        **{"global_head_dim": 16, "vocab_size_per_layer_input": 400, "hidden_size_per_layer_input": 8},
        **{"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5},
    },
    "phi3": {**SIZE, "max_position_embeddings": 256},
    "deberta-v2": {**SIZE, "pooler_hidden_size": 32},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256},
    "bert": {**SIZE, "max_position_embeddings": 128},
}

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}
PATCHES = {**VISION, "image_size": 8, "patch_size": 4}
#: The settings of the language model, of the vision tower, and of the whole.
MULTIMODAL = {
    "gemma3": ({"sliding_window": 5}, PATCHES, {"mm_tokens_per_image": 4}),
    "mistral3": ({"model_type": "mistral", "sliding_window": None}, {**PATCHES, "model_type": "pixtral"}, {}),
    "qwen3_5": (
        HYBRID,
        {"hidden_size": 16, "intermediate_size": 16, "depth": 3, "num_heads": 2, "out_hidden_size": 32},
        {},
    ),
}


def tokenizer(template=CHAT, adds_bos=False, bos="<s>", pad=None, encoder=False):
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    specials = ["<s>", "</s>", "<turn>", "<end>", "<pad>"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([" " + " ".join([*WORDS, "good", "bad", "yes", "no"]) + "\nuser\nassistant"] * 4, trainer)
    options = {}
    if encoder:
        inner.post_processor = processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 0), ("</s>", 1)]
        )
        options = {"model_input_names": ["input_ids", "token_type_ids", "attention_mask"]}
        pad = "<pad>"
        template = None
    elif adds_bos:
        inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, bos_token=bos, eos_token="</s>", pad_token=pad, chat_template=template, **options
    )


def model(family, vocabulary, task="CausalLM", seed=0, **config):
    ids = {
        "bos_token_id": vocabulary.bos_token_id,
        "eos_token_id": vocabulary.eos_token_id,
        "pad_token_id": vocabulary.pad_token_id,
    }
    # Large weights, so that attending to the wrong token shows.
    settings = {"vocab_size": len(vocabulary), "initializer_range": 0.1, **ids, **FAMILIES[family], **config}
    torch.manual_seed(seed)
    auto = getattr(transformers, f"AutoModelFor{task}")
    return auto.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()


class Models:
    """Saved tiny models, each made once."""

    def __init__(self, folder):
        self.folder = folder
        self.made = {}

    def get(self, family="llama", task="CausalLM", template=CHAT, pad=None, **config):
        key = json.dumps([family, task, template, pad, config], sort_keys=True)
        if key not in self.made:
            path = self.made[key] = str(self.folder / f"{family}-{len(self.made)}")
            vocabulary = tokenizer(template, pad=pad, encoder="bert" in family)
            model(family, vocabulary, task, **config).save_pretrained(path)
            vocabulary.save_pretrained(path)
        return self.made[key]

    def multimodal(self, family):
        folder = self.folder / f"{family}-multimodal"
        if not folder.exists():
            vocabulary = tokenizer(pad="<pad>")
            text, vision, own = MULTIMODAL[family]
            text = {**GROUPED, **text, "vocab_size": len(vocabulary), "initializer_range": 0.1, "pad_token_id": 4}
            config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(vision), **own)
            torch.manual_seed(0)
            transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
            vocabulary.save_pretrained(folder)
            (folder / "preprocessor_config.json").write_text("{}")
        return str(folder)

    def classifier(self, family="llama", **options):
        return self.get(family, "SequenceClassification", **{"num_labels": 1, "pad": "<pad>", **options})


def without_curves():
    """Drawing a report's curves takes longer than a tiny run. Tests that ask for `curves` get the real ones."""
    plots.training_curves = lambda *_: "<svg/>"
    monitor_plots.plots = lambda _: {}


def economise():
    """Leave out of this process the work that no test looks at."""
    without_curves()
    # Tiny models gain nothing from threads, and the workers already fill the cores.
    torch.set_num_threads(1)
    gc.set_threshold(50_000, 5, 5)
    atexit.register(gc.freeze)  # or a last collection takes a second
    # On the meta device this draws nothing, but takes a twentieth of a tiny run.
    draw = TORCH_INIT_FUNCTIONS["normal_"]
    TORCH_INIT_FUNCTIONS["normal_"] = lambda tensor, **options: tensor if tensor.is_meta else draw(tensor, **options)


def policy(path, precision="fp32"):
    return Policy(ModelSource(path).load("CausalLM")[0], precision)


def classifier(path, precision="fp32"):
    return Classifier(ModelSource(path).load("SequenceClassification")[0], precision)


@cache
def _pairs(count, seed):
    rng = random.Random(seed)

    def text(least, most):
        return "".join(f" {rng.choice(WORDS)}" for _ in range(rng.randint(least, most)))

    return [
        {
            "prompt": f"{n}{text(1, 6)}",
            "chosen": f"{text(0, 3)} good{text(0, 1)}",
            "rejected": f"{text(0, 3)} bad{text(0, 1)}",
        }
        for n in range(count)
    ]


def pairs(count, seed=0):
    """The response that says "good" is chosen."""
    return [dict(row) for row in _pairs(count, seed)]


def critiqued_pairs(count, seed=0):
    return [row | {"chosen_critique": "yes good", "rejected_critique": "no"} for row in pairs(count, seed)]


def rated_responses(count, seed=0):
    """Every other response says "good", and is rated higher."""
    return [
        {"prompt": row["prompt"], "response": row[side], "rating": float(side == "chosen")}
        for row, side in zip(pairs(count, seed), cycle(["chosen", "rejected"]))
    ]


def labelled_steps(count, seed=0):
    """Every other solution has a second step that says "bad", and is wrong."""
    return [
        {"prompt": row["prompt"], "completions": [row["chosen"], row[side]], "labels": [True, side == "chosen"]}
        for row, side in zip(pairs(count, seed), cycle(["chosen", "rejected"]))
    ]


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def largest_difference(first, second):
    first = weights(first)
    second = weights(second)
    assert first.keys() == second.keys()
    return max(float((first[name] - second[name]).abs().max()) for name in first)


def vowels(sample):
    """A reward that differs between almost any two random responses."""
    return sum(map(sample.response.count, "aeiou")) + len(sample.response) / 100


def rank(sample):
    """Tells which process scored a response."""
    return int(os.environ.get("RANK", 0))
