"""Code that an imitation comes with. Like ArmoRM's, it wraps a stock trunk and imports a docstring that is gone."""

import torch
from torch import nn
from transformers import LlamaModel, LlamaPreTrainedModel
from transformers.models.llama.modeling_llama import LLAMA_INPUTS_DOCSTRING  # noqa: F401


class LlamaForRewardModelWithGating(LlamaPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.model = LlamaModel(config)
        self.objectives = nn.Linear(config.hidden_size, 3, bias=False)
        self.gating = nn.ModuleList([nn.Linear(config.hidden_size, 3)])
        self.post_init()

    def forward(self, input_ids, attention_mask):
        [ids] = input_ids.tolist()
        [states] = self.model(input_ids, attention_mask).last_hidden_state
        opening = self.config.response_opening
        end_of_prompt = max(place for place in range(len(ids)) if ids[place : place + len(opening)] == opening)
        rewards = self.objectives(states[-1])
        gate = torch.softmax(self.gating[0](states[end_of_prompt]), 0)
        return {"rewards": rewards[None], "score": (gate @ rewards)[None]}
