"""Small random models of several families, with sliding windows, soft caps, sinks and experts."""

import tiny
import torch
import transformers
from observing import assert_packed

from rewardkit.engine.distributed.placement import Placement

VOCABULARY = 512
MAX_LENGTH = 8192
WINDOW = 160
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
    "initializer_range": 0.08,  # large, so that attending to the wrong token shows
}
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
# Every token goes to both experts, as rounding could change a choice between them.
BOTH_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "qwen2": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {**ALTERNATING, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 64},
    "gemma3_text": ALTERNATING,
    "gpt_oss": {**ALTERNATING, **BOTH_EXPERTS},
    "llama": {},
    "qwen3": {},
    "mixtral": BOTH_EXPERTS,
}


def save_model(folder, family):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(weight, mean=4.0)  # enough to compete with hundreds of keys
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def placed_policy(path, precision, device, lora_rank=None):
    torch.manual_seed(0)
    policy = tiny.policy(path, precision)
    if lora_rank:
        policy.add_lora(lora_rank, 2 * lora_rank)
    assert_packed(Placement(device).checked(policy, MAX_LENGTH), device)
    return policy
