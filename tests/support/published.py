"""Tiny random imitations of published reward models, each with a plain computation of what its authors would score."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import tiny
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import linear, relu

CODE = Path(__file__).with_name("published_code")
WIDTH = tiny.SIZE["hidden_size"]
REWARD_TOKEN = 4  # the tokenizer's <pad>, which no template writes


@dataclass
class Imitation:
    folder: Path
    tokenizer: object
    weights: dict

    def __post_init__(self):
        self.spec = {"type": "model", "path": str(self.folder), "trust_remote_code": True}

    def change(self, file="config.json", **fields):
        path = self.folder / file
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))
        return self

    def add(self, weights):
        self.weights |= weights
        save_file(self.weights, self.folder / "model.safetensors")
        return self

    def chat(self, prompt, response):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]
        return self.tokenizer.apply_chat_template(turns, tokenize=False)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)


class Decoder(Imitation):
    """A stock trunk, saved under another architecture's name with the head weights of `shapes`."""

    def __init__(self, folder, architecture, shapes, family="llama", template=tiny.CHAT, pad=None, **config):
        # It adds a BOS that the template lacks, which the authors' code leaves out.
        tokenizer = tiny.tokenizer(template, adds_bos=True, pad=pad)
        self.trunk = tiny.model(family, tokenizer, "SequenceClassification").model
        self.trunk.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        super().__init__(folder, transformers.AutoTokenizer.from_pretrained(folder), {})
        self.add({f"model.{name}": weight for name, weight in self.trunk.state_dict().items()})
        self.add({name: torch.randn(shape) / 3 for name, shape in shapes.items()})
        self.change(architectures=[architecture], **config)

    @torch.no_grad()
    def states(self, ids):
        return self.trunk(torch.tensor([ids])).last_hidden_state[0]


class OpenRlhf(Decoder):
    def __init__(self, folder, head="value_head", **options):
        super().__init__(folder, "RewardModel", {f"{head}.weight": (1, WIDTH)}, pad="</s>", **options)
        self.head = self.weights[f"{head}.weight"][0]

    def score(self, prompt, response):
        text = (self.chat(prompt, response) if self.tokenizer.chat_template else prompt + response).rstrip("\n")
        return float(self.states(self.ids(text if text.endswith("</s>") else text + " </s>"))[-1] @ self.head)


class TwoLayers(Decoder):
    def __init__(self, folder, architecture="INFORMForSequenceClassification", **options):
        shapes = {"0.weight": (WIDTH, WIDTH), "0.bias": (WIDTH,), "2.weight": (1, WIDTH), "2.bias": (1,)}
        super().__init__(folder, architecture, {f"score.{name}": shape for name, shape in shapes.items()}, **options)

    def score(self, prompt, response):
        state = self.states(self.ids(self.chat(prompt, response)))[-1]
        hidden = relu(linear(state, self.weights["score.0.weight"], self.weights["score.0.bias"]))
        return float(linear(hidden, self.weights["score.2.weight"], self.weights["score.2.bias"]))


class QwenReward(TwoLayers):
    def __init__(self, folder):
        auto_map = {"AutoConfig": "legacy.QwenRewardConfig", "AutoModel": "absent.Qwen2ForRewardModel"}
        super().__init__(folder, "Qwen2ForRewardModel", family="qwen2", auto_map=auto_map)
        shutil.copy(CODE / "legacy.py", folder)


class Gated(Decoder):
    """As ArmoRM: objectives at the last token, mixed by a gate that reads the end of the prompt."""

    def __init__(self, folder):
        shapes = {"objectives.weight": (3, WIDTH), "gating.0.weight": (3, WIDTH), "gating.0.bias": (3,)}
        auto_map = {"AutoModelForSequenceClassification": "gated.LlamaForRewardModelWithGating"}
        super().__init__(folder, "LlamaForRewardModelWithGating", shapes, auto_map=auto_map)
        self.change(response_opening=self.ids("<end>\n<turn>assistant\n"))
        shutil.copy(CODE / "gated.py", folder)

    def score(self, prompt, response):
        states = self.states(self.ids(self.chat(prompt, response)))
        end_of_prompt = states[len(self.ids(f"<turn>user\n{prompt}"))]
        gate = linear(end_of_prompt, self.weights["gating.0.weight"], self.weights["gating.0.bias"]).softmax(0)
        return float(gate @ self.weights["objectives.weight"] @ states[-1])


class RewardToken(Imitation):
    """As InternLM2: its own config, trunk and tokenizer class, and a token to append."""

    def __init__(self, folder, template=tiny.CHAT):
        tokenizer = tiny.tokenizer(template, adds_bos=True)
        tokenizer.save_pretrained(folder)
        super().__init__(folder, tokenizer, {})
        shutil.copy(CODE / "legacy.py", folder)
        torch.manual_seed(0)
        self.add({"model.words.weight": torch.randn(len(tokenizer), 8), "v_head.weight": torch.randn(1, 8)})
        config = {
            "model_type": "legacy",
            "architectures": ["LegacyForRewardModel"],
            "auto_map": {"AutoConfig": "legacy.LegacyConfig", "AutoModel": "legacy.LegacyForRewardModel"},
            "vocab_size": len(tokenizer),
            "reward_token_id": REWARD_TOKEN,
            "rope_theta": 100,
            "rope_scaling": None,
            "use_cache": True,
            "hidden_size": 8,
            "num_attention_heads": 1,
        }
        (folder / "config.json").write_text(json.dumps(config))
        self.change("tokenizer_config.json", auto_map={"AutoTokenizer": [None, "legacy.LegacyTokenizer"]})

    def score(self, prompt, response):
        ids = [*self.ids(self.chat(prompt, response).removesuffix("<pad>")), REWARD_TOKEN]
        turned = [
            self.weights["model.words.weight"][token] * torch.cos(place * 100 ** -(torch.arange(8) / 8))
            for place, token in enumerate(ids)
        ]
        return float(self.weights["v_head.weight"][0] @ sum(turned)) / len(ids)


def pickle_weights(model, shards):
    """Leave its weights in .bin files only."""
    (model.folder / "model.safetensors").unlink()
    files = ["pytorch_model.bin"] if shards == 1 else [f"pytorch_model-{n}.bin" for n in range(shards)]
    homes = {name: files[n % shards] for n, name in enumerate(model.weights)}
    for file in files:
        torch.save({name: weight for name, weight in model.weights.items() if homes[name] == file}, model.folder / file)
    if shards > 1:
        (model.folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
