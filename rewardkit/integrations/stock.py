"""A policy or a reward as a model that transformers, vLLM and TRL open without rewardkit."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rewardkit.core.errors import InputError, ScoringError
from rewardkit.core.loading.specs import load, reward_builder
from rewardkit.core.reward import Reward, Sum
from rewardkit.engine.models.classifier import Classifier
from rewardkit.engine.models.export import save_model
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.networks import Network
from rewardkit.engine.models.policy import Policy
from rewardkit.reports.summaries import SummaryRows
from rewardkit.reward_models.classifier import ClassifierReward
from rewardkit.robustness.calibrated import Calibrated

_PROMPTS = ["What is 2+2?"] * 2 + ["Name a colour."]
_RESPONSES = ["It is 4.", "No.", "Blue, like the sky in June."]


@dataclass
class Stock:
    """A model that is ready to export, and the reward that it stands for, if any."""

    source: ModelSource
    network: Network
    manifest: dict[str, Any]
    summary_rows: SummaryRows
    reward: Reward | None = None

    def save(self, folder: Path) -> None:
        save_model(self.network, folder)
        self.source.tokenizer.save_pretrained(folder)

    def check(self, folder: Path) -> SummaryRows:
        """The saved model must score as the reward that it came from."""
        if self.reward is None:
            return []
        exported = load(folder, precision=self.network.precision)
        before = self.reward(_PROMPTS, _RESPONSES)
        after = exported(_PROMPTS, _RESPONSES)
        values = torch.tensor([before, after])
        difference = float((values[0] - values[1]).abs().max())
        tolerance = 1e-3 if self.network.precision == "fp32" else 0.05
        if not difference <= tolerance * max(1.0, float(values.abs().max())):
            raise ScoringError(f"the export scores {after} where the reward gives {before}, so it was not kept.")
        return [("Checked", f"{len(before)} responses score within {difference:.0e} of the original")]


def as_stock(model: Any) -> Stock:
    is_folder = isinstance(model, str | os.PathLike) and os.path.isdir(os.path.expanduser(model))
    if is_folder and any(Path(model).expanduser().glob("*config.json")):
        source = ModelSource(model)
        if not source.is_classifier and source.manifest.get("kind", "policy") in ("policy", "judge"):
            network = Policy(load_language_model(source), "fp32")
            manifest = {
                name: value for name, value in source.manifest.items() if name not in ("format_version", "rewardkit")
            }
            return Stock(source, network, {"kind": "policy", **manifest}, _origin(source))
    return _classifier(reward_builder(model)())


def _classifier(reward: Reward) -> Stock:
    """The reward as a classifier with one output. Its factor and its choice of outputs are folded into the head."""
    inner, factor = _unwrapped(reward)
    source = inner.source
    renderer = inner.renderer
    model, _ = source.load("SequenceClassification")
    *_, head = (layer for layer in model.float().modules() if isinstance(layer, nn.Linear))
    output_weights = torch.zeros(1, head.out_features)
    for index, weight in inner.weights.items():
        output_weights[0, index] = factor * weight
    head.weight = nn.Parameter(output_weights @ head.weight)
    head.out_features = 1
    if head.bias is not None:
        head.bias = nn.Parameter(output_weights @ head.bias)
    model.config = config = copy.deepcopy(model.config)
    config.id2label = {0: "reward"}
    config.label2id = {"reward": 0}
    config.problem_type = "regression"
    manifest = {"kind": "bradley-terry", "max_length": renderer.max_length, **renderer.options.for_manifest()}
    manifest |= {"input": renderer.input} if renderer.input else {"chat_template": renderer.chat}
    if inner.mean is not None and inner.scale is not None and list(inner.weights.values()) == [1.0]:
        manifest |= {"mean": factor * inner.mean, "scale": abs(factor) * inner.scale}
    if reward is inner and "margin_scale" in source.manifest:
        manifest |= {"kind": "regression", "margin_scale": source.manifest["margin_scale"]}
    reads = {"pair": "the prompt and the response as a pair of texts", "response": "the response alone"}.get(
        renderer.input or "", "a chat, in its template" if renderer.chat else "the prompt and the response as one text"
    )
    summary_rows = [*_origin(source), ("Reads", f"{reads}, up to {renderer.max_length:,} tokens")]
    if factor != 1 or len(source.config.id2label) > 1:
        terms = [f"{factor * weight:.4g} x {source.config.id2label[n]}" for n, weight in inner.weights.items()]
        summary_rows.append(("Its one output", " + ".join(terms)))
    return Stock(source, Classifier(model, inner.network.precision), manifest, summary_rows, reward)


def _unwrapped(reward: Reward) -> tuple[ClassifierReward, float]:
    """The classifier inside, and what its value is multiplied by."""
    if type(reward) is ClassifierReward:
        return reward, 1.0
    if isinstance(reward, Calibrated):
        if reward.fitted.length_slope:
            raise InputError(
                "a stock classifier cannot take off a trend in length. Calibrate with --no-length, or serve it."
            )
        inner, factor = _unwrapped(reward.reward)
        return inner, factor / reward.fitted.temperature
    if isinstance(reward, Sum) and len(reward.members) == 1 and not reward.offset:
        inner, factor = _unwrapped(reward.members[0])
        return inner, factor * reward.weights[0]
    raise InputError(
        f"no stock classifier can stand for {reward.name}. Use rewardkit serve; or, with no `output`, "
        "upload its folder as it is."
    )


def _origin(source: ModelSource) -> SummaryRows:
    return [("Adapter", "merged into its base")] if source.stored_name and not source.is_stored else []
