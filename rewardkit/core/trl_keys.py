"""Every key of a TRL config, with its default in TRL 1.20 and what it is here.

It covers TRL's scripts, and those of alignment-handbook and open-r1. `integrations/trl_config/` applies it.
"""

from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

OFFLINE = ("sft", "reward", "dpo", "kto", "orpo")
ONLINE = ("grpo", "rloo")
TRAINERS = (*OFFLINE, *ONLINE)
GRPO = ("grpo",)


class ByTrainer(dict[str, Any]):
    """A default that differs between trainers. `other` is for the rest."""


class Key(NamedTuple):
    """A key whose `setting` is None has no equivalent, and is accepted only at its default."""

    setting: str | None
    default: Any = None
    trainers: Collection[str] = TRAINERS
    #: What to say beyond the setting's name, or the cure where there is none.
    advice: str = ""

    def default_for(self, trainer: str) -> Any:
        return self.default.get(trainer, self.default["other"]) if isinstance(self.default, ByTrainer) else self.default


def _parts(
    setting: str | None, advice: str = "", trainers: Collection[str] = TRAINERS, **defaults: Any
) -> dict[str, Key]:
    return {name: Key(setting, default, trainers, advice) for name, default in defaults.items()}


_BATCH = "It is the whole step's: per-device size x accumulation x processes, and for GRPO that over num_generations."
_UPDATES = "It is the optimiser steps in one pass over the sampled batch."
_NO_REFERENCE = ("reward", "orpo")
KEYS: dict[str, Key] = {
    # The model
    "model_name_or_path": Key("model"),
    "model_revision": Key("revision"),
    "model_init_kwargs": Key("revision", advice="`precision` and `trust_remote_code` are settings of their own."),
    "tokenizer_name_or_path": Key("tokenizer"),
    "trust_remote_code": Key("trust_remote_code", False),
    **_parts("precision", "It takes bf16 or fp32.", bf16=None, fp16=False, dtype=None, torch_dtype=None),
    **_parts("lora_rank", use_peft=False, lora_r=16),
    "peft_config": Key(None, advice="Give `lora_rank`, `lora_alpha` and `lora_targets`, or a PeftModel as `model`."),
    "lora_alpha": Key("lora_alpha", 32),
    "lora_dropout": Key("lora_dropout", 0.05),
    "lora_target_modules": Key("lora_targets"),
    "disable_dropout": Key(
        "lora_dropout", ByTrainer(sft=False, grpo=False, rloo=False, other=True), advice="No other dropout is ever on."
    ),
    "load_in_4bit": Key("load_in_4bit", False),
    "lora_modules_to_save": Key("lora_targets"),
    **_parts(None, "Pass a PeftModel as `model`.", lora_target_parameters=None, use_rslora=False, use_dora=False),
    **_parts(None, "Use `load_in_4bit`, which is nf4.", load_in_8bit=False, bnb_4bit_quant_type="nf4"),
    "router_aux_loss_coef": Key("router_aux_loss_coef"),
    # The data
    **_parts(
        "data",
        "A hub id is written owner/name@config:split.",
        dataset_name=None,
        dataset_config=None,
        dataset_train_split="train",
        datasets=None,
        dataset_mixture=None,
        dataset_mixer=None,
        dataset_splits=None,
        train_dataset=None,
    ),
    **_parts("eval_data", dataset_test_split="test", eval_dataset=None),
    "test_split_size": Key("eval_fraction"),
    "dataset_text_field": Key("columns", "text"),
    **_parts(
        "columns", "A `system` column holds a system prompt.", ONLINE, dataset_prompt_column=None, system_prompt=None
    ),
    **_parts("chat_template_file", chat_template=None, chat_template_path=None),
    "chat_template_kwargs": Key("chat_template_kwargs", None, ONLINE),
    "eos_token": Key("chat_template_file", advice="A turn ends at the template's own stop token."),
    **_parts("max_length", "", OFFLINE, max_length=1024, max_seq_length=None),
    "max_prompt_length": Key("max_prompt_length", advice="Online, it is `max_length` less `max_new_tokens`."),
    "truncation_mode": Key("truncation", "keep_start", OFFLINE),
    "assistant_only_loss": Key("all_turns", False, ("sft",)),
    "completion_only_loss": Key("prompt_loss", None, ("sft",), "It is the opposite."),
    "shuffle_dataset": Key("shuffle", ByTrainer(sft=False, other=True), ("sft", *ONLINE)),
    "train_sampling_strategy": Key("shuffle", "random"),
    "dataset_kwargs": Key("whole_text", None, ("sft",)),
    "packing": Key(
        None,
        False,
        ("sft",),
        "Rows are never padded here, and a batch counts rows. Remove it, and give the rows of a step as `batch_size`.",
    ),
    "group_by_length": Key(None, False, advice="Rows are never padded here. Remove it."),
    **_parts(
        None,
        "The reference is the model as it starts.",
        ref_model=None,
        ref_model_name_or_path=None,
        ref_model_init_kwargs=None,
    ),
    "dataloader_drop_last": Key(None, False, advice="An epoch's last batch may be short."),
    # The optimiser
    **_parts("batch_size", _BATCH, per_device_train_batch_size=8, gradient_accumulation_steps=1),
    "num_train_epochs": Key("epochs", 3),
    "max_steps": Key("max_steps", -1),
    "learning_rate": Key("learning_rate", ByTrainer(sft=2e-5, reward=1e-4, other=1e-6)),
    "lr_scheduler_type": Key("schedule", "linear"),
    "lr_scheduler_kwargs": Key("min_rate_ratio"),
    "warmup_steps": Key("warmup_steps", 0),
    "warmup_ratio": Key("warmup_ratio"),
    "optim": Key("optim", "adamw_torch"),
    "adam_beta1": Key("adam_beta1", 0.9),
    "adam_beta2": Key("adam_beta2", 0.999),
    "adam_epsilon": Key("adam_epsilon", 1e-8),
    "weight_decay": Key("weight_decay", 0.0),
    "max_grad_norm": Key("max_grad_norm", 1.0),
    "seed": Key("seed", 42),
    "data_seed": Key("seed", advice="It also seeds the order of the data."),
    **_parts("activation_checkpointing", gradient_checkpointing=None, activation_checkpointing=None),
    "deepspeed": Key("strategy", advice="It takes zero2 or zero3."),
    **_parts(
        None,
        optim_args=None,
        optim_target_modules=None,
        label_smoothing_factor=0.0,
        neftune_noise_alpha=None,
        parallelism_config=None,
        auto_find_batch_size=False,
        ignore_data_skip=False,
    ),
    # Evaluation and outputs
    "output_dir": Key("output"),
    "resume_from_checkpoint": Key("output", advice="The same command again resumes a run."),
    **_parts("eval_every", eval_strategy="no", evaluation_strategy=None, eval_steps=None),
    **_parts("save_every", save_strategy="steps", save_steps=500),
    "save_total_limit": Key("keep_checkpoints"),
    "load_best_model_at_end": Key("early_stopping", False),
    **_parts("early_stopping_metric", metric_for_best_model=None, greater_is_better=None),
    "report_to": Key("track"),
    **_parts("push_to_hub", "It takes the repository's name.", push_to_hub=False, hub_model_id=None),
    # The offline losses
    "beta": Key("beta", ByTrainer(grpo=0.0, rloo=0.05, other=0.1), ("dpo", "kto", "orpo", *ONLINE)),
    "loss_type": Key(
        "loss", ByTrainer(sft="nll", dpo="sigmoid", kto="kto", other="dapo"), ("sft", "dpo", "kto", "grpo")
    ),
    "loss_weights": Key("loss", None, ("dpo",), "A function of your own can add losses up."),
    "label_smoothing": Key("loss_options", 0.0, ("dpo",), "It is the `flip_rate` of the losses cdpo and rdpo."),
    "rpo_alpha": Key(None, None, ("dpo",), "`align rpo --variant reasoning` takes it as `eta`."),
    "precompute_ref_log_probs": Key("reference_cache", False, ("dpo", "kto"), "It takes a folder."),
    **_parts(
        None,
        "Write the loss as a function, for `loss`.",
        ("dpo",),
        ld_alpha=None,
        f_divergence_type="reverse_kl",
        use_weighting=False,
        reference_free=False,
    ),
    "desirable_weight": Key("liked_weight", 1.0, ("kto",)),
    "undesirable_weight": Key("disliked_weight", 1.0, ("kto",)),
    "center_rewards_coefficient": Key("center_rewards", None, ("reward",)),
    "sync_ref_model": Key(
        None, False, [name for name in TRAINERS if name not in _NO_REFERENCE], "The reference is fixed."
    ),
    # Sampling and rewards
    **_parts(
        "reward",
        "A list of functions, or a spec of type sum, adds rewards up.",
        ONLINE,
        reward_funcs=None,
        reward_weights=None,
        reward_model_name_or_path=None,
    ),
    "environment_factory": Key("environment", None, ONLINE),
    "max_tool_calling_iterations": Key("max_turns", None, GRPO, "It counts the last turn too."),
    "num_generations": Key("group_size", ByTrainer(rloo=2, other=8), ONLINE),
    "num_generations_eval": Key("eval_samples", None, ONLINE),
    "max_completion_length": Key("max_new_tokens", ByTrainer(orpo=None, other=512), ("orpo", *ONLINE)),
    "temperature": Key("temperature", 1.0, ONLINE),
    "top_p": Key("top_p", 1.0, ONLINE),
    "top_k": Key("top_k", 0, ONLINE),
    **_parts(
        None,
        "Sampling takes `temperature`, `top_p`, `top_k` and `stop`.",
        ONLINE,
        min_p=None,
        repetition_penalty=1.0,
        generation_kwargs=None,
        vllm_structured_outputs_regex=None,
    ),
    **_parts("generator", "It takes vllm or vllm-server.", ONLINE, use_vllm=False, vllm_mode="colocate"),
    **_parts("base_url", "", ONLINE, vllm_server_base_url=None, vllm_server_host="127.0.0.1", vllm_server_port=8000),
    "vllm_gpu_memory_utilization": Key("vllm_memory_share", None, ONLINE),
    "vllm_tensor_parallel_size": Key("vllm_tensor_parallel", 1, ONLINE),
    "vllm_max_model_length": Key("max_length", None, ONLINE),
    # The online losses
    "num_iterations": Key("update_epochs", 1, ONLINE),
    **_parts("minibatches", _UPDATES, ONLINE, steps_per_generation=None, generation_batch_size=None),
    "epsilon": Key("clip", 0.2, ONLINE),
    "epsilon_high": Key("clip_high", None, ONLINE),
    "scale_rewards": Key("advantage", "group", GRPO, "group is group-std, batch is batch-std, and none is group-mean."),
    "importance_sampling_level": Key("ratio", "token", GRPO),
    "use_bias_correction_kl": Key("kl_term", True, GRPO, "True is weighted-k3, and false is k3."),
    "mask_truncated_completions": Key("mask_truncated", False, ONLINE),
    "top_entropy_quantile": Key("entropy_share", 1.0, GRPO),
    **_parts(
        "importance_cap",
        "Each token's weight is cut to it.",
        GRPO,
        vllm_importance_sampling_correction=True,
        vllm_importance_sampling_mode="sequence_mask",
        vllm_importance_sampling_clip_max=3.0,
        vllm_importance_sampling_cap=None,
    ),
    **_parts(
        None,
        "Write the loss as a function, for `loss`.",
        GRPO,
        delta=None,
        entropy_coef=0.0,
        use_adaptive_entropy=False,
        off_policy_mask_threshold=None,
        vllm_importance_sampling_clip_min=None,
    ),
    "multi_objective_aggregation": Key(None, "sum_then_normalize", GRPO, "Write a function, for `advantage`."),
    **_parts(
        None,
        "`align grpo --advantage` takes a function.",
        ("rloo",),
        normalize_advantages=False,
        reward_clip_range=None,
    ),
}
#: Keys that a tracker or the hub reads from the environment.
VARIABLES = {
    "run_name": "WANDB_NAME",
    "wandb_entity": "WANDB_ENTITY",
    "wandb_project": "WANDB_PROJECT",
    "wandb_run_group": "WANDB_RUN_GROUP",
    "hub_token": "HF_TOKEN",
}
#: These change speed, memory or logs, or tune an option that is itself refused. A `*` stands for any ending.
_NO_EFFECT = """
    accelerator_config activation_checkpointing_kwargs activation_offloading attn_implementation
    average_tokens_across_devices batch_eval_metrics benchmarks bf16_full_eval bnb_4bit_quant_storage
    cache_implementation callbacks cast_lm_head_to_fp32 code_* cosine_* dataloader_* dataset_batch_size
    dataset_num_proc dataset_streaming ddp_* debug disable_tqdm discopop_tau do_eval do_predict do_train
    ds3_gather_for_generation e2b_router_url enable_jit_checkpoint entropy_coef_* entropy_target
    eval_accumulation_steps eval_delay eval_do_concat_batches eval_on_start eval_packing eval_use_gather_object
    f_alpha_divergence_coef fp16_full_eval fp16_opt_level fsdp fsdp_config full_determinism generate_during_eval
    gradient_checkpointing_kwargs half_precision_backend hub_* ignore_bias_buffers include_for_* include_num_*
    is_encoder_decoder label_names label_pad_token_id length_column_name liger_kernel_config local_rank log_*
    logging_* lora_task_type no_cuda num_completions_to_print overwrite_output_dir packing_strategy pad_to_multiple_of
    pad_token padding_free padding_value per_device_eval_batch_size precompute_ref_batch_size prediction_loss_only
    project ref_model_mixup_alpha ref_model_sync_steps remove_unused_columns restore_callback_states_from_checkpoint
    sapo_* save_on_each_node save_only_model save_safetensors skip_memory_metrics streaming tf32 torch_compile*
    torch_empty_cache_steps trackio_* transformers_continuous_batching_config use_bnb_nested_quant use_cache use_cpu
    use_flash_attention_2 use_liger_* use_logits_to_keep use_transformers_* vespo_* vllm_device vllm_enable_sleep_mode
    vllm_group_port vllm_model_impl vllm_server_timeout wandb_log_unique_prompts
"""


def has_no_effect(name: str) -> bool:
    return name not in KEYS and any(fnmatchcase(name, pattern) for pattern in _NO_EFFECT.split())


def is_trl_key(name: str) -> bool:
    return name in KEYS or name in VARIABLES or name == "env" or has_no_effect(name)


def hint(name: str, settings: Collection[str]) -> str:
    """What to give in place of a name of TRL's, to a command that has `settings`. Empty if it is not one."""
    key = KEYS.get(name)
    if name == "loss_type" and "averaging" in settings:
        return " TRL's `loss_type` is `averaging` here: grpo is sequence, dapo is tokens, and dr_grpo is fixed."
    if key and key.setting in settings:
        return f" TRL's `{name}` is `{key.setting}` here. {key.advice}".rstrip()
    if "learning_rate" not in settings or not is_trl_key(name):
        return ""
    if key:
        return f" TRL's `{name}` has no equivalent in this command. {key.advice}".rstrip()
    if name in VARIABLES:
        return f" For TRL's `{name}`, set the environment variable {VARIABLES[name]}."
    return f" TRL's `{name}` is not needed here. Remove it."
