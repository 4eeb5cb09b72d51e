"""Runs with other optimisers and adapters. As a script, it takes MODEL FOLDER STRATEGY:JOB ..., and resumes each."""

import sys
from contextlib import suppress
from pathlib import Path

import jobs
import peft
import tiny
import torch
import transformers

import rewardkit as rk

JOBS = {
    "rmsprop": {"optim": "rmsprop", "learning_rate": 1e-4},
    "own": {"optim": "sgd", "adapter": {"use_dora": True, "modules_to_save": ["input_layernorm", "model.norm"]}},
    "own-head": {"optim": "sgd", "adapter": {"modules_to_save": ["lm_head", "embed_tokens"]}},
}


def run(job, model, output, **changes):
    settings = {"learning_rate": 0.02, **JOBS[job], **changes}
    if "adapter" in settings:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **settings.pop("adapter"))
        model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    usual = {"data": tiny.pairs(9), "batch_size": 3, "micro_batch_tokens": 40, "report_samples": 0}
    return rk.align("dpo", model=model, output=output, **usual, **settings)


if __name__ == "__main__":
    tiny.economise()
    for order in sys.argv[3:]:
        strategy, _, job = order.partition(":")
        arguments = (job, sys.argv[1], Path(sys.argv[2], order))
        with suppress(rk.StoppedError):
            run(*arguments, strategy=strategy, callbacks=[jobs.sigterm_after(1)])
        run(*arguments, strategy=strategy)
