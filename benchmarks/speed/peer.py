"""The peer's side: TRL's trainers, or a transformers pipeline. With no `micro_batch`, it keeps its defaults."""

import torch
import transformers
import trl
from datasets import Dataset
from torch.nn.attention import SDPBackend, sdpa_kernel
from turns import GROUP, Turns, text_length

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


class Reporter(transformers.TrainerCallback):
    def __init__(self, turns):
        self.turns = turns

    def on_train_begin(self, *args, **kwargs):
        self.turns.begin()

    def on_log(self, *args, logs, **kwargs):
        mean_length = logs.get("completions/mean_length")
        sampled = [mean_length] * responses_in_a_step(self.turns.task) if mean_length else []
        self.turns.end(loss=logs.get("loss"), sampled=sampled)


def responses_in_a_step(task):
    """A pair counts as one."""
    return task.batch * (GROUP if task.kind == "grpo" else 1)


def score(turns):
    task = turns.task
    classify = transformers.pipeline("text-classification", task.reward, dtype=DTYPES[task.precision])
    tokenizer = classify.tokenizer
    options = {"batch_size": task.micro_batch} if task.micro_batch else {}
    turns.begin()
    while True:
        texts = [
            tokenizer.apply_chat_template([*row["prompt"], {"role": "assistant", "content": response}], tokenize=False)
            for row in turns.batch()
            for response in row["replies"]
        ]
        lengths = list(map(len, tokenizer(texts)["input_ids"]))
        order = sorted(range(len(texts)), key=lengths.__getitem__)
        found = classify([texts[n] for n in order], function_to_apply="none", add_special_tokens=False, **options)
        turns.end(scores=[result["score"] for _, result in sorted(zip(order, found, strict=True))])


def settings_for(task):
    rows = responses_in_a_step(task)
    size = task.micro_batch or min(rows, 8)
    return {
        **{"output_dir": task.output, "max_steps": 1000, "save_strategy": "no", "logging_steps": 1},
        **{"learning_rate": task.learning_rate, "lr_scheduler_type": "constant", "report_to": "none"},
        **{"bf16": task.precision == "bf16", "use_cpu": not torch.cuda.is_available(), "disable_tqdm": True},
        **{"per_device_train_batch_size": size, "gradient_accumulation_steps": rows // size},
        **{"optim": "adamw_torch_fused", "use_liger_kernel": task.liger},
        **({"gradient_checkpointing": task.checkpointing} if task.micro_batch else {}),
    }


def ppo(turns, extras):
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    task = turns.task
    frozen = DTYPES[turns.task.precision]
    writer = transformers.AutoModelForCausalLM
    scorer = transformers.AutoModelForSequenceClassification
    tokenizer = transformers.AutoTokenizer.from_pretrained(task.model, padding_side="left")
    tokenizer.pad_token = tokenizer.unk_token or tokenizer.pad_token  # this trainer cannot tell a pad from a stop
    ids = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in turns.rows]
    rows = Dataset.from_dict({"input_ids": ids})
    own = {"response_length": task.new_tokens, "num_ppo_epochs": 1, "num_mini_batches": 1, "temperature": 1.0}
    own |= {"stop_token": "eos", "num_sample_generations": 0, "total_episodes": 1000 * task.batch}
    trainer = PPOTrainer(
        PPOConfig(**settings_for(task), **own),
        tokenizer,
        model=writer.from_pretrained(task.model, dtype=torch.float32),
        ref_model=writer.from_pretrained(task.model, dtype=frozen),
        reward_model=scorer.from_pretrained(task.reward, dtype=frozen),
        value_model=scorer.from_pretrained(task.reward, dtype=torch.float32),
        train_dataset=rows,
        eval_dataset=rows,
        **extras,
    )
    # It has no setting that keeps rows in order.
    in_order = torch.utils.data.DataLoader(rows, task.batch, collate_fn=trainer.data_collator)
    trainer.dataloader = trainer.accelerator.prepare(in_order)
    return trainer


def grpo(task, settings, extras):
    own = {"num_generations": GROUP, "max_completion_length": task.new_tokens, "beta": 0.0, "shuffle_dataset": False}
    if task.vllm:
        own |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 8192}

    def reward(completions, **_):
        return [text_length(completion[0]["content"]) for completion in completions]

    trainer = trl.GRPOTrainer(task.model, reward, trl.GRPOConfig(**settings, **own), **extras)
    # cuDNN's attention plans anew for each key length, which while sampling is at each token.
    without_cudnn = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    trainer.model.generate = sdpa_kernel(without_cudnn)(trainer.model.generate)
    return trainer


def compact_reference(task):
    """With fp32 embeddings, its residual stream is in fp32 like the policy's, so the two start out equal."""
    reference = transformers.AutoModelForCausalLM.from_pretrained(task.model, dtype=DTYPES[task.precision])
    reference.get_input_embeddings().float()
    return reference


def trainer_for(turns):
    task = turns.task
    extras = {"callbacks": [Reporter(turns)]}
    if task.lora:
        from peft import LoraConfig

        head = {"modules_to_save": ["score"]} if task.kind == "rm" else {}
        extras["peft_config"] = LoraConfig(r=task.lora, lora_alpha=2 * task.lora, target_modules="all-linear", **head)
    if task.kind == "ppo":
        return ppo(turns, extras)
    dtype = DTYPES[task.precision] if task.lora and task.compact_frozen else torch.float32
    settings = settings_for(task) | {"model_init_kwargs": {"dtype": dtype, "attn_implementation": "sdpa"}}
    extras["train_dataset"] = Dataset.from_list(turns.rows)
    if task.kind == "grpo":
        return grpo(task, settings, extras)
    settings |= {"train_sampling_strategy": "sequential", "max_length": None}
    if task.kind == "rm":
        return trl.RewardTrainer(task.reward, args=trl.RewardConfig(**settings), **extras)
    if task.compact_frozen and not task.lora:
        extras["ref_model"] = compact_reference(task)
    return trl.DPOTrainer(task.model, args=trl.DPOConfig(**settings, beta=0.1), **extras)


def train(turns):
    trainer = trainer_for(turns)
    for weight in trainer.model.parameters():
        if weight.requires_grad:  # peft leaves a reward head in the type of the frozen weights
            weight.data = weight.data.float()
    trainer.train()


if __name__ == "__main__":
    turns = Turns()
    (score if turns.task.kind == "score" else train)(turns)
