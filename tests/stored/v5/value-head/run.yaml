format_version: 2
began_in_format: 2
id: 79731551eb13
command: align value_losses:Settings
settings:
  data: steps.jsonl
  columns: {}
  labels: {}
  decimal: null
  encoding: null
  quoting: null
  skip_bad_rows: false
  chat_template_file: null
  chat_template_kwargs: null
  model: base
  revision: null
  tokenizer: null
  trust_remote_code: false
  lora_rank: null
  lora_alpha: null
  lora_targets: []
  lora_dropout: 0.0
  load_in_4bit: false
  optim: adamw
  weight_decay: 0.0
  adam_beta1: 0.9
  adam_beta2: 0.999
  adam_epsilon: 1.0e-08
  max_grad_norm: 1.0
  eval_data: null
  eval_fraction: null
  eval_every: 10
  max_eval_rows: null
  early_stopping: null
  early_stopping_metric: null
  save_every: 100
  keep_checkpoints: 0
  track: []
  callbacks: []
  output: value-head
  overwrite: false
  max_steps: 2
  batch_size: 2
  learning_rate: 0.01
  schedule: linear
  warmup_steps: 0
  warmup_ratio: null
  warmup_from_zero: false
  min_rate_ratio: 0.0
  router_aux_loss_coef: null
  max_length: 2048
  chat_template: true
  template_date: '2027-01-01'
  precision: fp32
  shared_prefix: true
  micro_batch_tokens: null
  strategy: auto
  shard_group_size: null
  activation_checkpointing: false
  device_memory: null
  offload_optimizer: false
  token_cache: null
  dry_run: false
  shuffle: true
  seed: 0
  plan_processes: null
  plan_device: null
  push_to_hub: null
  epochs: null
  truncation: prompt-first
  max_prompt_length: null
  report_samples: 0
  offload_frozen: false
  reward: null
  whole_text: false
  critic: shared
  critic_learning_rate: 0.025
  separator: \n\s*\n
left_open:
  max_length: null
  precision: auto
  template_date: null
  critic_learning_rate: null
  warmup_steps: null
  eval_every: null
steps: 2
strategy: one process
paths:
  policy: shared-prefix path
  critic: a head on the policy
memory: micro-batches of 1,024 tokens; activation checkpointing off; about 0.60 GiB
  of 23.54 GiB
data_fingerprint: 78c461f368eb671523a3689f23fd41f9
model_fingerprints:
  base: 10d9ec48a2291c1b6a0be37c6ce5f866
versions:
  rewardkit: 0.2.0.dev0
  python: 3.11.17
  torch: 2.13.0+cpu
  transformers: 5.27.1
  accelerate: 1.16.0
  peft: 0.22.0
