"""Code that an imitation comes with. It relies on transformers 4 in each way that InternLM2's and Qwen's do."""

import torch
import transformers
from torch import nn
from transformers.modeling_outputs import SequenceClassifierOutput


class QwenRewardConfig(transformers.PretrainedConfig):
    model_type = "qwen2"


class LegacyConfig(transformers.PretrainedConfig):
    model_type = "legacy"

    def __init__(self, rope_theta=10, rope_scaling=None, use_cache=True, **options):
        self.rope_theta = rope_theta
        self.rope_scaling = rope_scaling
        self.use_cache = use_cache
        super().__init__(**options)


class LegacyTokenizer(transformers.PreTrainedTokenizerFast):
    """Stands for a class that gives other ids than its files declare, now that its converter is not called."""

    def __call__(self, *texts, **options):
        encoded = super().__call__(*texts, **options)
        return {**encoded, "input_ids": [token + 1 for token in encoded["input_ids"]]}


class Trunk(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.words = nn.Embedding(config.vocab_size, 8, config.pad_token_id)
        factor = 1 if config.rope_scaling is None else config.rope_scaling["factor"]
        self.register_buffer("inv_freq", config.rope_theta ** -(torch.arange(8) / 8) / factor, persistent=False)

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device)
        return (self.words(ids) * torch.cos(places[:, None] * self.inv_freq)).mean(1)


class LegacyForRewardModel(transformers.PreTrainedModel):
    config_class = LegacyConfig
    base_model_prefix = "model"
    _tied_weights_keys = ["v_head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.model = Trunk(config)
        self.v_head = nn.Linear(8, getattr(config, "outputs", 1), bias=False)
        self.post_init()

    def forward(self, input_ids, attention_mask):
        if self.config.use_cache:
            transformers.DynamicCache.from_legacy_cache(None)
        return SequenceClassifierOutput(logits=self.v_head(self.model(input_ids)))


class LegacyForSequenceClassification(LegacyForRewardModel):
    def get_input_embeddings(self):
        return self.model.words
