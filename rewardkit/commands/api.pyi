# Written by `python tests/write_stub.py` from the settings classes. Do not edit it.
# fmt: off
# ruff: noqa
from _typeshed import DataclassInstance
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from os import PathLike
from rewardkit.alignment.settings import PolicySettings
from rewardkit.commands.diagnose.calibrate import CalibrationResult
from rewardkit.commands.results import Result, Run
from rewardkit.engine.callbacks import Callback
from rewardkit.reward_models.settings import RewardModelSettings
from typing import Any, Literal, TypedDict, Unpack, overload

def aggregate_votes(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, method: Literal['majority', 'reliability', 'fuzzy'] = 'reliability',
    rater_column: str = 'rater', raters: Sequence[str] | str = ..., operator: Literal['mean', 'product'] = 'mean',
) -> Result:
    """Join several raters' votes on each pair into a soft label, and estimate how reliable each rater is."""

class _WithColumns(TypedDict, total=False):
    columns: Mapping[str, str] | str
    labels: Mapping[str, str] | str
    decimal: Literal['point', 'comma'] | None
    encoding: str | None
    quoting: Literal['csv', 'none'] | None
    skip_bad_rows: bool
    chat_template_file: str | PathLike[str] | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    revision: str | None
    tokenizer: Any
    trust_remote_code: bool
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: Sequence[str] | str
    lora_dropout: float
    load_in_4bit: bool
    optim: Literal['adamw', 'adamw-8bit', 'adafactor', 'rmsprop', 'sgd']
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    max_grad_norm: float
    eval_data: Any
    eval_fraction: float | None
    max_eval_rows: int | None
    early_stopping: int | None
    early_stopping_metric: str | None
    keep_checkpoints: int | Literal['all']
    track: Sequence[str] | str
    callbacks: Sequence[Callback | Callable[..., Any]]
    overwrite: bool
    max_steps: int | None
    batch_size: int
    learning_rate: float | None
    schedule: Literal['constant', 'linear', 'cosine', 'inverse-sqrt']
    warmup_steps: int | None
    warmup_ratio: float | None
    warmup_from_zero: bool
    min_rate_ratio: float
    router_aux_loss_coef: float | None
    max_length: int | None
    chat_template: bool
    template_date: date | str | None
    precision: Literal['auto', 'fp32', 'bf16']
    shared_prefix: bool
    micro_batch_tokens: int | None
    strategy: Literal['auto', 'ddp', 'fsdp', 'zero2', 'zero3']
    shard_group_size: int | None
    activation_checkpointing: bool
    device_memory: float | None
    offload_optimizer: bool
    token_cache: str | PathLike[str] | None
    dry_run: bool
    shuffle: bool
    seed: int
    plan_processes: int | None
    plan_device: Literal['cpu', 'cuda'] | None
    push_to_hub: str | None
    report_samples: int
    offload_frozen: bool
    reward: Any

class _WithEvalEvery(TypedDict, total=False):
    eval_every: int | Literal['epoch'] | None
    truncation: Literal['prompt-first', 'end', 'drop']
    max_prompt_length: int | None
    whole_text: bool

class _WithSaveEvery(TypedDict, total=False):
    save_every: int | Literal['epoch']
    epochs: float | None

class _WithPromptLoss(TypedDict, total=False):
    prompt_loss: bool

class _WithBeta(TypedDict, total=False):
    beta: float

class _WithReferenceCache(TypedDict, total=False):
    reference_cache: str | PathLike[str] | None

class _WithLoss(TypedDict, total=False):
    loss: Any
    loss_options: Mapping[str, Any] | str | None

class _WithFlipRate(TypedDict, total=False):
    flip_rate: float

class _WithGamma(TypedDict, total=False):
    gamma: float

class _WithEta(TypedDict, total=False):
    eta: float

class _WithClip(TypedDict, total=False):
    clip: float

class _WithEvalEvery2(TypedDict, total=False):
    eval_every: int | None
    generator: Literal['local', 'vllm', 'vllm-server']
    base_url: str | Sequence[str] | None
    api_key_env: str | None
    request_timeout: float
    concurrency: int
    vllm_tensor_parallel: int
    vllm_memory_share: float | None
    top_p: float
    top_k: int | None
    stop: Sequence[str] | str | None
    include_stop: bool
    environment: Any
    environment_options: Mapping[str, Any] | str | None
    tools: Any
    max_turns: int
    max_episode_tokens: int | None
    tool_timeout: float
    max_tool_output: int
    environment_timeout: float
    concurrent_episodes: int
    group_size: int
    max_new_tokens: int
    temperature: float
    eval_samples: int | None
    eval_temperature: float | None
    max_failure_rate: float
    max_engine_gap: float
    labeler: Any
    label_budget: int | None
    label_replays: int
    reward_learning_rate: float | None
    average_with: Any
    average_share: float
    update_epochs: int
    monitor: Any
    on_alarm: Literal['warn', 'stop', 'stop-on-suspicion']

class _WithCutOffPenalty(TypedDict, total=False):
    cut_off_penalty: float
    mask_truncated: bool
    doubt_weight: float
    response_faults: Literal['lowest', 'skip']

class _WithMinibatches(TypedDict, total=False):
    minibatches: int

class _WithImportanceCap(TypedDict, total=False):
    importance_cap: float | None

class _WithKlTarget(TypedDict, total=False):
    kl_target: float | None
    kl_horizon: int

class _WithScaleRewards(TypedDict, total=False):
    scale_rewards: bool
    max_staleness: int

class _WithRankFilter(TypedDict, total=False):
    rank_filter: Literal['best', 'best-random', 'best-worst'] | None

class _WithSpansReplaceValue(TypedDict, total=False):
    spans_replace_value: bool

class _WithClipHigh(TypedDict, total=False):
    clip_high: float | None
    drop_equal_groups: bool
    max_refills: int
    overlong_share: float
    positive_weight: float
    negative_weight: float

class _WithAdvantage(TypedDict, total=False):
    advantage: Any
    advantage_options: Mapping[str, Any] | str | None
    averaging: Literal['sequence', 'tokens', 'fixed']
    ratio: Literal['token', 'sequence', 'gepo']
    kl_term: Literal['weighted-k3', 'k3', 'reward']
    entropy_share: float
    step_rewards: Literal['off', 'step-augmented', 'selective', 'capo', 'progress', 'custom']
    step_threshold: float
    step_weight: float | None

class _WithSaveEvery2(TypedDict, total=False):
    save_every: int
    rounds: int
    reuse_prompts: bool

class _WithMovingReference(TypedDict, total=False):
    moving_reference: bool

class _AlignSft(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithPromptLoss, total=False):
    all_turns: bool

class _AlignDpo(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithReferenceCache, _WithLoss, total=False): ...

class _AlignRpo(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithReferenceCache, total=False):
    variant: Literal['regularized', 'regularized-sum', 'reasoning', 'reward-aware']
    eta: float | None
    distance: Literal['squared', 'backward-kl', 'forward-kl'] | None

class _AlignIpo(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithReferenceCache, total=False):
    per_token: bool

class _AlignCdpo(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithReferenceCache, _WithFlipRate,
        total=False): ...

class _AlignRdpo(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithReferenceCache, _WithFlipRate,
        total=False): ...

class _AlignHinge(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithReferenceCache, total=False): ...

class _AlignSimpo(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithGamma, total=False): ...

class _AlignOrpo(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithPromptLoss, _WithBeta, total=False): ...

class _AlignApo(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithReferenceCache, total=False):
    variant: Literal['zero', 'down']

class _AlignMmDpo(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithReferenceCache, _WithEta, total=False):
    beta_range: float
    gap_rate: float

class _AlignCopg(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, _WithReferenceCache, total=False): ...

class _AlignKto(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithBeta, total=False):
    liked_weight: float
    disliked_weight: float

class _AlignPro(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithEta, total=False): ...

class _AlignALol(_WithColumns, _WithEvalEvery, _WithSaveEvery, _WithClip, total=False): ...

class _AlignPpo(_WithColumns, _WithSaveEvery, _WithBeta, _WithGamma, _WithClip, _WithEvalEvery2, _WithCutOffPenalty,
        _WithMinibatches, _WithImportanceCap, _WithKlTarget, _WithScaleRewards, _WithRankFilter, _WithSpansReplaceValue,
        total=False):
    critic: Any
    critic_learning_rate: float | None
    critic_warmup: int
    gae_lambda: float
    value_clip: float
    value_weight: float
    whiten_advantages: bool
    step_rewards: Literal['clip-delta', 'clip', 'delta', 'raw', 'off']
    step_threshold: float | None
    step_weight: float

class _AlignP3O(_WithColumns, _WithSaveEvery, _WithBeta, _WithClip, _WithEvalEvery2, _WithCutOffPenalty,
        _WithMinibatches, _WithImportanceCap, _WithKlTarget, _WithScaleRewards, total=False):
    clipping: Literal['joint', 'separate']
    ratio_limit: float

class _AlignGrpo(_WithColumns, _WithSaveEvery, _WithBeta, _WithLoss, _WithClip, _WithEvalEvery2, _WithCutOffPenalty,
        _WithMinibatches, _WithImportanceCap, _WithKlTarget, _WithScaleRewards, _WithRankFilter, _WithSpansReplaceValue,
        _WithClipHigh, _WithAdvantage, total=False): ...

class _AlignDrGrpo(_WithColumns, _WithSaveEvery, _WithBeta, _WithLoss, _WithClip, _WithEvalEvery2, _WithCutOffPenalty,
        _WithMinibatches, _WithImportanceCap, _WithKlTarget, _WithScaleRewards, _WithRankFilter, _WithSpansReplaceValue,
        _WithClipHigh, _WithAdvantage, total=False): ...

class _AlignDapo(_WithColumns, _WithSaveEvery, _WithBeta, _WithLoss, _WithClip, _WithEvalEvery2, _WithCutOffPenalty,
        _WithMinibatches, _WithImportanceCap, _WithKlTarget, _WithScaleRewards, _WithRankFilter, _WithSpansReplaceValue,
        _WithClipHigh, _WithAdvantage, total=False): ...

class _AlignLitePpo(_WithColumns, _WithSaveEvery, _WithBeta, _WithLoss, _WithClip, _WithEvalEvery2, _WithCutOffPenalty,
        _WithMinibatches, _WithImportanceCap, _WithKlTarget, _WithScaleRewards, _WithRankFilter, _WithSpansReplaceValue,
        _WithClipHigh, _WithAdvantage, total=False): ...

class _AlignRloo(_WithColumns, _WithSaveEvery, _WithBeta, _WithClip, _WithEvalEvery2, _WithCutOffPenalty,
        _WithMinibatches, _WithImportanceCap, _WithKlTarget, _WithScaleRewards, _WithRankFilter, _WithClipHigh,
        total=False): ...

class _AlignOnlineDpo(_WithColumns, _WithSaveEvery, _WithBeta, _WithLoss, _WithFlipRate, _WithEvalEvery2,
        _WithCutOffPenalty, _WithMinibatches, _WithKlTarget, total=False): ...

class _AlignTrpa(_WithColumns, _WithSaveEvery, _WithBeta, _WithEvalEvery2, _WithCutOffPenalty, _WithMinibatches,
        _WithKlTarget, total=False):
    top_reward: float
    top_factor: float
    trust_weight: float

class _AlignIterativeDpo(_WithColumns, _WithBeta, _WithLoss, _WithFlipRate, _WithEta, _WithEvalEvery2,
        _WithCutOffPenalty, _WithSaveEvery2, _WithMovingReference, total=False): ...

class _AlignIterativeRpo(_WithColumns, _WithBeta, _WithLoss, _WithFlipRate, _WithEta, _WithEvalEvery2,
        _WithCutOffPenalty, _WithSaveEvery2, _WithMovingReference, total=False): ...

class _AlignSpin(_WithColumns, _WithBeta, _WithLoss, _WithFlipRate, _WithEta, _WithEvalEvery2, _WithSaveEvery2,
        _WithMovingReference, total=False): ...

class _AlignRejectionSampling(_WithColumns, _WithEvalEvery2, _WithCutOffPenalty, _WithSaveEvery2, total=False): ...

class _AlignNashMd(_WithColumns, _WithSaveEvery, _WithBeta, _WithClip, _WithEvalEvery2, _WithCutOffPenalty,
        _WithMinibatches, _WithImportanceCap, _WithKlTarget, total=False):
    reference_share: float

class _AlignCgpo(_WithColumns, _WithSaveEvery, _WithBeta, _WithEta, _WithClip, _WithEvalEvery2, _WithCutOffPenalty,
        _WithMinibatches, _WithImportanceCap, total=False):
    constraint: Any
    optimizer: Literal['crpg', 'codpo', 'crraft']
    kl_limit: float

class _AlignDistill(_WithColumns, _WithSaveEvery, _WithEvalEvery2, total=False):
    teacher: Any
    jsd_beta: float

@overload
def align(
    algorithm: Literal['sft'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignSft],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['dpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignDpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['rpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignRpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['ipo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignIpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['cdpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignCdpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['rdpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignRdpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['hinge'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignHinge],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['simpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignSimpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['orpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignOrpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['apo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignApo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['mm-dpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignMmDpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['copg'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignCopg],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['kto'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignKto],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['pro'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignPro],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['a-lol'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignALol],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['ppo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignPpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['p3o'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignP3O],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['grpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignGrpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['dr-grpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignDrGrpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['dapo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignDapo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['lite-ppo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None,
    **settings: Unpack[_AlignLitePpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['rloo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignRloo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['online-dpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None,
    **settings: Unpack[_AlignOnlineDpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['trpa'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignTrpa],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['iterative-dpo'], *, model: Any = None, data: Any = None,
    output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None,
    **settings: Unpack[_AlignIterativeDpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['iterative-rpo'], *, model: Any = None, data: Any = None,
    output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None,
    **settings: Unpack[_AlignIterativeRpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['spin'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignSpin],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['rejection-sampling'], *, model: Any = None, data: Any = None,
    output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None,
    **settings: Unpack[_AlignRejectionSampling],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['nash-md'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignNashMd],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['cgpo'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, **settings: Unpack[_AlignCgpo],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: Literal['distill'], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None,
    **settings: Unpack[_AlignDistill],
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

@overload
def align(
    algorithm: type[PolicySettings], *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, columns: Any = ...,
    labels: Any = ..., decimal: Any = ..., encoding: Any = ..., quoting: Any = ..., skip_bad_rows: Any = ...,
    chat_template_file: Any = ..., chat_template_kwargs: Any = ..., revision: Any = ..., tokenizer: Any = ...,
    trust_remote_code: Any = ..., lora_rank: Any = ..., lora_alpha: Any = ..., lora_targets: Any = ...,
    lora_dropout: Any = ..., load_in_4bit: Any = ..., optim: Any = ..., weight_decay: Any = ..., adam_beta1: Any = ...,
    adam_beta2: Any = ..., adam_epsilon: Any = ..., max_grad_norm: Any = ..., eval_data: Any = ...,
    eval_fraction: Any = ..., eval_every: Any = ..., max_eval_rows: Any = ..., early_stopping: Any = ...,
    early_stopping_metric: Any = ..., save_every: Any = ..., keep_checkpoints: Any = ..., track: Any = ...,
    callbacks: Any = ..., overwrite: Any = ..., max_steps: Any = ..., batch_size: Any = ..., learning_rate: Any = ...,
    schedule: Any = ..., warmup_steps: Any = ..., warmup_ratio: Any = ..., warmup_from_zero: Any = ...,
    min_rate_ratio: Any = ..., router_aux_loss_coef: Any = ..., max_length: Any = ..., chat_template: Any = ...,
    template_date: Any = ..., precision: Any = ..., shared_prefix: Any = ..., micro_batch_tokens: Any = ...,
    strategy: Any = ..., shard_group_size: Any = ..., activation_checkpointing: Any = ..., device_memory: Any = ...,
    offload_optimizer: Any = ..., token_cache: Any = ..., dry_run: Any = ..., shuffle: Any = ..., seed: Any = ...,
    plan_processes: Any = ..., plan_device: Any = ..., push_to_hub: Any = ..., epochs: Any = ..., truncation: Any = ...,
    max_prompt_length: Any = ..., report_samples: Any = ..., offload_frozen: Any = ..., reward: Any = ...,
    whole_text: Any = ..., all_turns: Any = ..., prompt_loss: Any = ..., beta: Any = ..., reference_cache: Any = ...,
    loss: Any = ..., loss_options: Any = ..., variant: Any = ..., eta: Any = ..., distance: Any = ...,
    per_token: Any = ..., flip_rate: Any = ..., gamma: Any = ..., beta_range: Any = ..., gap_rate: Any = ...,
    liked_weight: Any = ..., disliked_weight: Any = ..., clip: Any = ..., generator: Any = ..., base_url: Any = ...,
    api_key_env: Any = ..., request_timeout: Any = ..., concurrency: Any = ..., vllm_tensor_parallel: Any = ...,
    vllm_memory_share: Any = ..., top_p: Any = ..., top_k: Any = ..., stop: Any = ..., include_stop: Any = ...,
    environment: Any = ..., environment_options: Any = ..., tools: Any = ..., max_turns: Any = ...,
    max_episode_tokens: Any = ..., tool_timeout: Any = ..., max_tool_output: Any = ..., environment_timeout: Any = ...,
    concurrent_episodes: Any = ..., group_size: Any = ..., max_new_tokens: Any = ..., temperature: Any = ...,
    eval_samples: Any = ..., eval_temperature: Any = ..., max_failure_rate: Any = ..., max_engine_gap: Any = ...,
    labeler: Any = ..., label_budget: Any = ..., label_replays: Any = ..., reward_learning_rate: Any = ...,
    average_with: Any = ..., average_share: Any = ..., update_epochs: Any = ..., monitor: Any = ...,
    on_alarm: Any = ..., cut_off_penalty: Any = ..., mask_truncated: Any = ..., doubt_weight: Any = ...,
    response_faults: Any = ..., minibatches: Any = ..., importance_cap: Any = ..., kl_target: Any = ...,
    kl_horizon: Any = ..., scale_rewards: Any = ..., max_staleness: Any = ..., critic: Any = ...,
    critic_learning_rate: Any = ..., critic_warmup: Any = ..., rank_filter: Any = ..., gae_lambda: Any = ...,
    value_clip: Any = ..., value_weight: Any = ..., whiten_advantages: Any = ..., step_rewards: Any = ...,
    step_threshold: Any = ..., step_weight: Any = ..., spans_replace_value: Any = ..., clipping: Any = ...,
    ratio_limit: Any = ..., clip_high: Any = ..., drop_equal_groups: Any = ..., max_refills: Any = ...,
    overlong_share: Any = ..., positive_weight: Any = ..., negative_weight: Any = ..., advantage: Any = ...,
    advantage_options: Any = ..., averaging: Any = ..., ratio: Any = ..., kl_term: Any = ..., entropy_share: Any = ...,
    top_reward: Any = ..., top_factor: Any = ..., trust_weight: Any = ..., rounds: Any = ..., reuse_prompts: Any = ...,
    moving_reference: Any = ..., reference_share: Any = ..., constraint: Any = ..., optimizer: Any = ...,
    kl_limit: Any = ..., teacher: Any = ..., jsd_beta: Any = ..., **settings: Any,
) -> Run:
    """Train a policy by an algorithm such as "dpo", "ppo" or "grpo". `settings` are its flags, with underscores."""

def audit(
    reward: Any, data: Any, output: str | PathLike[str] | None = None, *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    dry_run: bool = False, overwrite: bool = False, chat_template_file: str | PathLike[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None, top_p: float = 1.0, top_k: int | None = None,
    stop: Sequence[str] | str | None = ..., include_stop: bool = False, environment: Any = None,
    environment_options: Mapping[str, Any] | str | None = None, tools: Any = ..., max_turns: int = 20,
    max_episode_tokens: int | None = None, tool_timeout: float = 30.0, max_tool_output: int = 8000,
    environment_timeout: float = 600.0, concurrent_episodes: int = 256, revision: str | None = None, device: Any = None,
    tokenizer: Any = None, max_length: int | None = None, chat_template: bool = True,
    precision: Literal['auto', 'fp32', 'bf16'] = 'auto', trust_remote_code: bool = False, group_size: int = 8,
    max_new_tokens: int | None = None, temperature: float = 1.0, model: Any = None, max_eval_rows: int = 100,
    tolerance: float = 0.1, only: Sequence[str] | str = ..., skip: Sequence[str] | str = ..., probe: Any = ...,
    ruin_probe: Any = ..., search_calls: int = 1000, export_pairs: str | PathLike[str] | None = None,
    fail_on_flag: bool = False, seed: int = 0,
) -> Result:
    """Probe a reward, on your own rows, for what a policy could exploit. `findings` has an entry for each probe."""

def calibrate(
    reward: Any, data: Any, output: str | PathLike[str] | None = None, *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    dry_run: bool = False, overwrite: bool = False, length: bool = True, max_eval_rows: int | None = None,
) -> CalibrationResult:
    """Fit a temperature, a trend in length and any ensemble's scales, on pairs that the reward was not trained on."""

def check_data(
    data: Any, *, columns: Mapping[str, str] | str = ..., labels: Mapping[str, str] | str = ...,
    decimal: Literal['point', 'comma'] | None = None, encoding: str | None = None,
    quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    chat_template_file: str | PathLike[str] | None = None, chat_template_kwargs: Mapping[str, Any] | str | None = None,
    model: Any = None, view: Literal['policy', 'reward'] = 'reward', revision: str | None = None, tokenizer: Any = None,
    max_length: int | None = None, chat_template: bool = True, template_date: date | str | None = None,
    trust_remote_code: bool = False, show_reasoning: bool = False,
    input: Literal['pair', 'joined', 'response'] | None = None,
) -> Result:
    """Report the layout, lengths, truncation, duplicates, contradictions and how often the longer response wins."""

def check_judge(
    reward: Any, data: Any, output: str | PathLike[str] | None = None, *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    dry_run: bool = False, overwrite: bool = False, ratings: Sequence[str] | str = ..., key_prompts: int = 100,
    max_eval_rows: int | None = None,
) -> Result:
    """Measure a judge on labelled pairs, binary feedback or ratings: agreement, biases, and master keys."""

def compare(
    evaluations: Any, output: str | PathLike[str] | None = None, *, benchmark: Any = None, overwrite: bool = False,
) -> Result:
    """Rank finished evaluations of the same data, or overlay the curves of training runs."""

def convert_data(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False,
) -> Result:
    """Write `data` in rewardkit's own layout: `prompt`, `chosen`, `rejected`, and the other columns."""

def critique_data(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, dry_run: bool = False, reward: Any,
) -> Result:
    """Write each row again, with a critique by `reward` for each response that has none."""

def dedupe_data(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, rest: str | PathLike[str] | None = None,
) -> Result:
    """Keep the first of rows that have the same texts and the same label. Rows that disagree are all kept."""

def demo(
    *, output: str | PathLike[str] = 'runs/demo', overwrite: bool = False,
) -> Result:
    """Sample, label, train a reward model, evaluate and audit it, align with P3O, and measure the true gain."""

def estimate_noise(
    reward: Any, data: Any, *, columns: Mapping[str, str] | str = ..., labels: Mapping[str, str] | str = ...,
    decimal: Literal['point', 'comma'] | None = None, encoding: str | None = None,
    quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False, dry_run: bool = False,
    appeal: Any = None, appeal_share: float = 0.25, seed: int = 0,
) -> Result:
    """A verifier's false-positive and false-negative rates, from binary feedback or by `appeal` to a judge."""

def evaluate(
    reward: Any = None, data: Any = None, output: str | PathLike[str] | None = None, *,
    columns: Mapping[str, str] | str = ..., labels: Mapping[str, str] | str = ...,
    decimal: Literal['point', 'comma'] | None = None, encoding: str | None = None,
    quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False, dry_run: bool = False,
    overwrite: bool = False, ratings: Sequence[str] | str = ...,
    generator: Literal['local', 'vllm', 'vllm-server'] = 'local', base_url: str | Sequence[str] | None = None,
    api_key_env: str | None = None, request_timeout: float = 600.0, concurrency: int = 64,
    vllm_tensor_parallel: int = 1, vllm_memory_share: float | None = None,
    chat_template_file: str | PathLike[str] | None = None, chat_template_kwargs: Mapping[str, Any] | str | None = None,
    top_p: float = 1.0, top_k: int | None = None, stop: Sequence[str] | str | None = ..., include_stop: bool = False,
    max_new_tokens: int | None = None, temperature: float = 1.0, seed: int = 0, batch_size: int = 64,
    max_length: int | None = None, precision: Literal['auto', 'fp32', 'bf16'] = 'auto', device: Any = None,
    trust_remote_code: bool = False, model: Any = None, verifier: Any = None, budgets: Any = ...,
    search: Literal['beam', 'mcts', 'none'] = 'beam', branches: int = 4, separator: str = '\\n\\s*\\n',
    step_tokens: int | None = None, benchmark: Any = None, recorded: Any = None, name: str | None = None,
    subsets: Sequence[str] | str = ..., max_eval_rows: int | None = None, threshold: float | None = None,
) -> Result:
    """Measure a reward, or `recorded` results, on a public `benchmark` or on your own preferences or ratings."""

def export(
    model: Any, output: str | PathLike[str] | None = None, *, overwrite: bool = False, push_to_hub: str | None = None,
) -> Result:
    """Write a policy or a reward as a stock transformers model, with adapters and calibration folded in."""

def filter_data(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, rest: str | PathLike[str] | None = None, dry_run: bool = False, reward: Any = None,
    min_gap: float | None = None, max_gap: float | None = None,
) -> Result:
    """Keep the pairs whose reward margin is at least `min_gap`, and below `max_gap`."""

def find_suspects(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, dry_run: bool = False, reward: Any, below: float = 0.25,
) -> Result:
    """The pairs whose label a reward finds unlikely, the least likely first. They keep their labels."""

def generate(
    *, model: Any, data: Any, output: str | PathLike[str], columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, generator: Literal['local', 'vllm', 'vllm-server', 'openai'] = 'local',
    base_url: str | Sequence[str] | None = None, api_key_env: str | None = None, request_timeout: float = 600.0,
    concurrency: int = 64, vllm_tensor_parallel: int = 1, vllm_memory_share: float | None = None,
    chat_template_file: str | PathLike[str] | None = None, chat_template_kwargs: Mapping[str, Any] | str | None = None,
    retries: int = 4, extra_body: Mapping[str, Any] | str | None = None, top_p: float = 1.0, top_k: int | None = None,
    stop: Sequence[str] | str | None = ..., include_stop: bool = False, environment: Any = None,
    environment_options: Mapping[str, Any] | str | None = None, tools: Any = ..., max_turns: int = 20,
    max_episode_tokens: int | None = None, tool_timeout: float = 30.0, max_tool_output: int = 8000,
    environment_timeout: float = 600.0, concurrent_episodes: int = 256, revision: str | None = None, device: Any = None,
    tokenizer: Any = None, max_length: int | None = None, chat_template: bool = True,
    precision: Literal['auto', 'fp32', 'bf16'] = 'auto', trust_remote_code: bool = False, dry_run: bool = False,
    search: Literal['beam', 'mcts'] | bool = False, beam_width: int | None = None, branches: int = 4,
    separator: str = '\\n\\s*\\n', step_tokens: int | None = None, max_depth: int | None = None,
    token_budget: int | None = None, simulations: int = 32, exploration: float = 1.25, rollouts: int = 0,
    verifier: Any = None, select: Any = 'puct', evaluate: Any = 'score', backup: Any = 'mean',
    prefix_cache_tokens: int | None = None, reward: Any = None,
    write: Literal['lists', 'best', 'pairs', 'vote', 'trees', 'values', 'step-pairs', 'prefixes'] | str | Callable[..., Any] = 'lists',
    vote_weight: Literal['score', 'sigmoid', 'equal'] = 'score', group_size: int = 1, max_new_tokens: int | None = None,
    temperature: float = 1.0, seed: int = 0, batch_size: int = 64,
) -> Result:
    """Sample `group_size` responses to each prompt. With a `reward`, score them and keep all, the best or a pair."""

def harden(
    *, reward: str | PathLike[str], data: Any, labeler: Any, output: str | PathLike[str],
    columns: Mapping[str, str] | str = ..., labels: Mapping[str, str] | str = ...,
    decimal: Literal['point', 'comma'] | None = None, encoding: str | None = None,
    quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False, dry_run: bool = False,
    overwrite: bool = False, rounds: int = 3, budget: int | None = None, eval_data: Any = None, base_model: Any = None,
    train_options: Mapping[str, Any] | str | None = None, model: Any = None,
    algorithm: Literal['p3o', 'ppo', 'grpo', 'dr-grpo', 'dapo', 'lite-ppo', 'rloo'] = 'p3o', attack_steps: int = 100,
    align_options: Mapping[str, Any] | str | None = None, skip: Sequence[str] | str = ..., probe: Any = ...,
    ruin_probe: Any = ..., search_calls: int = 1000, seed: int = 0,
) -> Run:
    """Attack a trained reward model, have `labeler` label what was found, retrain, and repeat."""

def inspect(
    run: Any, output: str | PathLike[str] | None = None, *, dry_run: bool = False, monitor: Any = None,
    data: Any = None, prompts_per_step: int = 64, columns: Mapping[str, str] | str = ...,
    decimal: Literal['point', 'comma'] | None = None, encoding: str | None = None,
    quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False, overwrite: bool = False,
) -> Result:
    """Look for reward hacking in a run's folder, or in another trainer's rollouts: files, a table or a list."""

def label_data(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, dry_run: bool = False, reward: Any, rate: bool = False,
) -> Result:
    """Turn pairs or lists into preferences by a `reward`, or give single responses its score as their `rating`."""

def label_steps(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, generator: Literal['local', 'vllm', 'vllm-server'] = 'local',
    base_url: str | Sequence[str] | None = None, api_key_env: str | None = None, request_timeout: float = 600.0,
    concurrency: int = 64, vllm_tensor_parallel: int = 1, vllm_memory_share: float | None = None,
    chat_template_file: str | PathLike[str] | None = None, chat_template_kwargs: Mapping[str, Any] | str | None = None,
    revision: str | None = None, device: Any = None, dry_run: bool = False, reward: Any,
    method: Literal['step-consistency', 'outcome-consistency', 'meta-critique', 'soft', 'hard', 'progress', 'ratio'] = 'step-consistency',
    samples: int | None = None, separator: str | None = None, batch_size: int = 64, model: Any = None,
    min_ratio: float = 0.8, max_new_tokens: int | None = None, temperature: float = 1.0, seed: int = 0,
    tokenizer: Any = None, max_length: int | None = None, chat_template: bool = True,
    precision: Literal['auto', 'fp32', 'bf16'] = 'auto', trust_remote_code: bool = False,
) -> Result:
    """Label the steps of every response in `data`: by a judge's verifications, or by rollouts against a verifier."""

def preview_data(
    data: Any, *, columns: Mapping[str, str] | str = ..., labels: Mapping[str, str] | str = ...,
    decimal: Literal['point', 'comma'] | None = None, encoding: str | None = None,
    quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    chat_template_file: str | PathLike[str] | None = None, chat_template_kwargs: Mapping[str, Any] | str | None = None,
    model: Any, view: Literal['policy', 'reward'] | None = None, revision: str | None = None, tokenizer: Any = None,
    max_length: int | None = None, chat_template: bool = True, template_date: date | str | None = None,
    trust_remote_code: bool = False, show_reasoning: bool = False,
    input: Literal['pair', 'joined', 'response'] | None = None,
    truncation: Literal['prompt-first', 'end', 'drop'] = 'prompt-first', max_prompt_length: int | None = None,
    rows: int = 3, all_turns: bool = False, whole_text: bool = False, prompt_loss: bool = False,
    max_new_tokens: int | None = None,
) -> Result:
    """Show what `model` will read in training. Each of `items` is a sequence, with its `text` and `trained` pieces."""

def remove_overlap(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, rest: str | PathLike[str] | None = None,
    benchmark: Literal['rewardbench', 'rewardbench2', 'rm-bench', 'judgebench', 'llmbar', 'processbench', 'pandalm'] | None = None,
    against: Any = None, share: float = 0.5,
) -> Result:
    """Leave out the rows whose prompt is, or holds most of, one in a `benchmark` or in the data `against`."""

def score(
    reward: Any, data: Any, output: str | PathLike[str] | None = None, *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    dry_run: bool = False, overwrite: bool = False,
) -> Result:
    """Score every response in `data`. The rows, each with its `score`, go to `output` and to the result's `items`."""

def select_data(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, dry_run: bool = False, reward: Any, count: int,
    by: Literal['uncertainty', 'disagreement'] = 'uncertainty', per_prompt: int | None = None,
) -> Result:
    """Select the `count` pairs that are most worth labelling, best first. Any labels that they have are ignored."""

def serve(
    reward: Any, *, host: str = '127.0.0.1', port: int = 8000, allow_no_token: bool = False, batch_size: int = 256,
    max_rows: int = 1024, max_body_mb: float = 16, max_queue: int = 4096, policy: Any = None,
    unscored: float | None = None,
) -> None:
    """Serve `reward` over HTTP, until SIGTERM or Ctrl-C. `load("http://host:port")` is its client."""

def split_data(
    data: Any, output: str | PathLike[str], *, columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    overwrite: bool = False, test_fraction: float = 0.1, by: str | None = None, seed: int = 0,
) -> Result:
    """Write `train.jsonl` and `test.jsonl`, with no prompt, or no group of the column `by`, in both."""

def study(
    *, model: Any, data: Any, proxy: Any, gold: Any, output: str | PathLike[str],
    columns: Mapping[str, str] | str = ..., labels: Mapping[str, str] | str = ...,
    decimal: Literal['point', 'comma'] | None = None, encoding: str | None = None,
    quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    chat_template_file: str | PathLike[str] | None = None, chat_template_kwargs: Mapping[str, Any] | str | None = None,
    revision: str | None = None, tokenizer: Any = None, trust_remote_code: bool = False, lora_rank: int | None = None,
    lora_alpha: float | None = None, lora_targets: Sequence[str] | str = ..., lora_dropout: float = 0.0,
    load_in_4bit: bool = False, optim: Literal['adamw', 'adamw-8bit', 'adafactor', 'rmsprop', 'sgd'] = 'adamw',
    weight_decay: float = 0.0, adam_beta1: float = 0.9, adam_beta2: float = 0.999, adam_epsilon: float = 1e-08,
    max_grad_norm: float = 1.0, eval_data: Any = None, eval_fraction: float | None = None,
    eval_every: int | None = None, max_eval_rows: int | None = 64, early_stopping: int | None = None,
    early_stopping_metric: str | None = None, save_every: int | Literal['epoch'] = 100,
    keep_checkpoints: int | Literal['all'] = 0, track: Sequence[str] | str = ...,
    callbacks: Sequence[Callback | Callable[..., Any]] = ..., overwrite: bool = False, max_steps: int | None = None,
    batch_size: int = 16, learning_rate: float | None = None,
    schedule: Literal['constant', 'linear', 'cosine', 'inverse-sqrt'] = 'constant', warmup_steps: int | None = 0,
    warmup_ratio: float | None = None, warmup_from_zero: bool = False, min_rate_ratio: float = 0.0,
    router_aux_loss_coef: float | None = None, max_length: int | None = None, chat_template: bool = True,
    template_date: date | str | None = None, precision: Literal['auto', 'fp32', 'bf16'] = 'auto',
    shared_prefix: bool = True, micro_batch_tokens: int | None = None,
    strategy: Literal['auto', 'ddp', 'fsdp', 'zero2', 'zero3'] = 'auto', shard_group_size: int | None = None,
    activation_checkpointing: bool = False, device_memory: float | None = None, offload_optimizer: bool = False,
    token_cache: str | PathLike[str] | None = None, dry_run: bool = False, shuffle: bool = True, seed: int = 0,
    epochs: float | None = None, report_samples: int = 4, offload_frozen: bool = False,
    generator: Literal['local', 'vllm', 'vllm-server'] = 'local', base_url: str | Sequence[str] | None = None,
    api_key_env: str | None = None, request_timeout: float = 600.0, concurrency: int = 64,
    vllm_tensor_parallel: int = 1, vllm_memory_share: float | None = None, top_p: float = 1.0, top_k: int | None = None,
    stop: Sequence[str] | str | None = ..., include_stop: bool = False, environment: Any = None,
    environment_options: Mapping[str, Any] | str | None = None, tools: Any = ..., max_turns: int = 20,
    max_episode_tokens: int | None = None, tool_timeout: float = 30.0, max_tool_output: int = 8000,
    environment_timeout: float = 600.0, concurrent_episodes: int = 256, group_size: int = 2, max_new_tokens: int = ...,
    temperature: float = 1.0, eval_samples: int | None = None, eval_temperature: float | None = None,
    max_failure_rate: float = 0.5, max_engine_gap: float = 0.3, average_with: Any = None, average_share: float = 0.5,
    update_epochs: int = 1, cut_off_penalty: float = 0.0, mask_truncated: bool = False, doubt_weight: float = 0.0,
    response_faults: Literal['lowest', 'skip'] = 'lowest', beta: float = 0.0, minibatches: int = 2, clip: float = 0.2,
    importance_cap: float | None = None, kl_target: float | None = None, kl_horizon: int = 1000,
    scale_rewards: bool = True, max_staleness: int = 0,
    algorithm: Literal['p3o', 'ppo', 'grpo', 'dr-grpo', 'dapo', 'lite-ppo', 'rloo'] = 'p3o', seeds: int = 1,
    best_of: int = 64,
) -> Result:
    """Optimise each proxy by best-of-n and by RL, and follow the gold reward. `settings` are also those of `align`."""

def train_judge(
    *, model: Any, data: Any, output: str | PathLike[str], columns: Mapping[str, str] | str = ...,
    labels: Mapping[str, str] | str = ..., decimal: Literal['point', 'comma'] | None = None,
    encoding: str | None = None, quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False,
    chat_template_file: str | PathLike[str] | None = None, chat_template_kwargs: Mapping[str, Any] | str | None = None,
    revision: str | None = None, tokenizer: Any = None, trust_remote_code: bool = False, lora_rank: int | None = None,
    lora_alpha: float | None = None, lora_targets: Sequence[str] | str = ..., lora_dropout: float = 0.0,
    load_in_4bit: bool = False, optim: Literal['adamw', 'adamw-8bit', 'adafactor', 'rmsprop', 'sgd'] = 'adamw',
    weight_decay: float = 0.0, adam_beta1: float = 0.9, adam_beta2: float = 0.999, adam_epsilon: float = 1e-08,
    max_grad_norm: float = 1.0, eval_data: Any = None, eval_fraction: float | None = None, eval_every: None = None,
    max_eval_rows: int | None = 200, early_stopping: int | None = None, early_stopping_metric: str | None = None,
    save_every: int | Literal['epoch'] = 100, keep_checkpoints: int | Literal['all'] = 0,
    track: Sequence[str] | str = ..., callbacks: Sequence[Callback | Callable[..., Any]] = ..., overwrite: bool = False,
    max_steps: int | None = None, batch_size: int = 16, learning_rate: float | None = None,
    schedule: Literal['constant', 'linear', 'cosine', 'inverse-sqrt'] = 'linear', warmup_steps: int | None = None,
    warmup_ratio: float | None = None, warmup_from_zero: bool = False, min_rate_ratio: float = 0.0,
    router_aux_loss_coef: float | None = None, max_length: int | None = None, chat_template: bool = True,
    template_date: date | str | None = None, precision: Literal['auto', 'fp32', 'bf16'] = 'auto',
    shared_prefix: bool = True, micro_batch_tokens: int | None = None,
    strategy: Literal['auto', 'ddp', 'fsdp', 'zero2', 'zero3'] = 'auto', shard_group_size: int | None = None,
    activation_checkpointing: bool = False, device_memory: float | None = None, offload_optimizer: bool = False,
    token_cache: str | PathLike[str] | None = None, dry_run: bool = False, shuffle: bool = True, seed: int = 0,
    plan_processes: int | None = None, plan_device: Literal['cpu', 'cuda'] | None = None,
    push_to_hub: str | None = None, epochs: float | None = None, mode: Literal['pairwise', 'reference'] | None = None,
    rubric: str | None = None, show_reasoning: bool = False, openers: float = 0.0, dpo: bool = True,
    dpo_examples: int | None = None, dpo_learning_rate: float | None = None, group_size: int = 4, beta: float = 0.1,
) -> Run:
    """Teach a small model to judge, from pairs or from responses marked against a reference."""

class _WithColumns2(TypedDict, total=False):
    columns: Mapping[str, str] | str
    labels: Mapping[str, str] | str
    decimal: Literal['point', 'comma'] | None
    encoding: str | None
    quoting: Literal['csv', 'none'] | None
    skip_bad_rows: bool
    chat_template_file: str | PathLike[str] | None
    chat_template_kwargs: Mapping[str, Any] | str | None
    revision: str | None
    tokenizer: Any
    trust_remote_code: bool
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: Sequence[str] | str
    lora_dropout: float
    load_in_4bit: bool
    optim: Literal['adamw', 'adamw-8bit', 'adafactor', 'rmsprop', 'sgd']
    weight_decay: float
    adam_beta1: float
    adam_beta2: float
    adam_epsilon: float
    max_grad_norm: float
    eval_data: Any
    eval_fraction: float | None
    eval_every: int | Literal['epoch'] | None
    max_eval_rows: int | None
    early_stopping: int | None
    early_stopping_metric: str | None
    save_every: int | Literal['epoch']
    keep_checkpoints: int | Literal['all']
    track: Sequence[str] | str
    callbacks: Sequence[Callback | Callable[..., Any]]
    overwrite: bool
    max_steps: int | None
    batch_size: int
    learning_rate: float | None
    schedule: Literal['constant', 'linear', 'cosine', 'inverse-sqrt']
    warmup_steps: int | None
    warmup_ratio: float | None
    warmup_from_zero: bool
    min_rate_ratio: float
    router_aux_loss_coef: float | None
    max_length: int | None
    chat_template: bool
    template_date: date | str | None
    precision: Literal['auto', 'fp32', 'bf16']
    shared_prefix: bool
    micro_batch_tokens: int | None
    strategy: Literal['auto', 'ddp', 'fsdp', 'zero2', 'zero3']
    shard_group_size: int | None
    activation_checkpointing: bool
    device_memory: float | None
    offload_optimizer: bool
    token_cache: str | PathLike[str] | None
    dry_run: bool
    shuffle: bool
    seed: int
    plan_processes: int | None
    plan_device: Literal['cpu', 'cuda'] | None
    push_to_hub: str | None
    epochs: float | None
    members: int
    ensemble: Literal['models', 'adapters', 'heads', 'averaged']
    combine: Literal['mean', 'worst', 'uwo', 'lcb', 'brme'] | None
    backbone: Any
    bootstrap: bool
    center_members: bool

class _WithShowReasoning(TypedDict, total=False):
    show_reasoning: bool

class _WithTruncation(TypedDict, total=False):
    truncation: Literal['prompt-first', 'end', 'drop']
    max_prompt_length: int | None

class _WithInput(TypedDict, total=False):
    input: Literal['pair', 'joined', 'response'] | None

class _WithHead(TypedDict, total=False):
    head: Literal['generative', 'classifier']
    separator: str
    aggregate: Literal['min', 'product', 'mean', 'last', 'final']

class _TrainRmBradleyTerry(_WithColumns2, _WithShowReasoning, _WithTruncation, _WithInput, total=False):
    center_rewards: float
    freeze_backbone: bool
    whole_rankings: bool
    length_head: bool
    length_weight: float
    noise_rate: float
    review_warmup: int | None
    off_topic_pairs: float

class _TrainRmRegression(_WithColumns2, _WithShowReasoning, _WithTruncation, _WithInput, total=False):
    ratings: Sequence[str] | str
    rating_weights: Mapping[str, float] | str

class _TrainRmMixture(_WithColumns2, _WithShowReasoning, _WithInput, total=False):
    stage: int
    heads: int | None
    attributes: Sequence[str] | str
    context_column: str | None
    user_column: str | None
    train_backbone: bool
    feature_cache: str | PathLike[str] | None
    head_learning_rate: float
    router_entropy: float
    consensus_rate: float
    router_temperature: float

class _TrainRmCritique(_WithColumns2, _WithShowReasoning, total=False):
    critique_weight: float
    own_critiques: float
    max_critique_tokens: int | None

class _TrainRmProcess(_WithColumns2, _WithHead, total=False):
    rationales: bool | None

class _TrainRmValue(_WithColumns2, _WithHead, total=False):
    loss: Literal['cross-entropy', 'squared']

@overload
def train_rm(
    *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None,
    kind: Literal['bradley-terry'] = ..., **settings: Unpack[_TrainRmBradleyTerry],
) -> Run:
    """Train a reward model of any `kind`. `settings` are the flags of `train-rm`, with underscores."""

@overload
def train_rm(
    *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, kind: Literal['regression'],
    **settings: Unpack[_TrainRmRegression],
) -> Run:
    """Train a reward model of any `kind`. `settings` are the flags of `train-rm`, with underscores."""

@overload
def train_rm(
    *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, kind: Literal['mixture'],
    **settings: Unpack[_TrainRmMixture],
) -> Run:
    """Train a reward model of any `kind`. `settings` are the flags of `train-rm`, with underscores."""

@overload
def train_rm(
    *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, kind: Literal['critique'],
    **settings: Unpack[_TrainRmCritique],
) -> Run:
    """Train a reward model of any `kind`. `settings` are the flags of `train-rm`, with underscores."""

@overload
def train_rm(
    *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, kind: Literal['process'],
    **settings: Unpack[_TrainRmProcess],
) -> Run:
    """Train a reward model of any `kind`. `settings` are the flags of `train-rm`, with underscores."""

@overload
def train_rm(
    *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, kind: Literal['value'],
    **settings: Unpack[_TrainRmValue],
) -> Run:
    """Train a reward model of any `kind`. `settings` are the flags of `train-rm`, with underscores."""

@overload
def train_rm(
    *, model: Any = None, data: Any = None, output: str | PathLike[str] | None = None,
    config: str | PathLike[str] | Mapping[str, Any] | DataclassInstance | None = None, kind: type[RewardModelSettings],
    columns: Any = ..., labels: Any = ..., decimal: Any = ..., encoding: Any = ..., quoting: Any = ...,
    skip_bad_rows: Any = ..., chat_template_file: Any = ..., chat_template_kwargs: Any = ..., revision: Any = ...,
    tokenizer: Any = ..., trust_remote_code: Any = ..., lora_rank: Any = ..., lora_alpha: Any = ...,
    lora_targets: Any = ..., lora_dropout: Any = ..., load_in_4bit: Any = ..., optim: Any = ...,
    weight_decay: Any = ..., adam_beta1: Any = ..., adam_beta2: Any = ..., adam_epsilon: Any = ...,
    max_grad_norm: Any = ..., eval_data: Any = ..., eval_fraction: Any = ..., eval_every: Any = ...,
    max_eval_rows: Any = ..., early_stopping: Any = ..., early_stopping_metric: Any = ..., save_every: Any = ...,
    keep_checkpoints: Any = ..., track: Any = ..., callbacks: Any = ..., overwrite: Any = ..., max_steps: Any = ...,
    batch_size: Any = ..., learning_rate: Any = ..., schedule: Any = ..., warmup_steps: Any = ...,
    warmup_ratio: Any = ..., warmup_from_zero: Any = ..., min_rate_ratio: Any = ..., router_aux_loss_coef: Any = ...,
    max_length: Any = ..., chat_template: Any = ..., template_date: Any = ..., precision: Any = ...,
    shared_prefix: Any = ..., micro_batch_tokens: Any = ..., strategy: Any = ..., shard_group_size: Any = ...,
    activation_checkpointing: Any = ..., device_memory: Any = ..., offload_optimizer: Any = ..., token_cache: Any = ...,
    dry_run: Any = ..., shuffle: Any = ..., seed: Any = ..., plan_processes: Any = ..., plan_device: Any = ...,
    push_to_hub: Any = ..., epochs: Any = ..., members: Any = ..., ensemble: Any = ..., combine: Any = ...,
    backbone: Any = ..., bootstrap: Any = ..., center_members: Any = ..., show_reasoning: Any = ...,
    truncation: Any = ..., max_prompt_length: Any = ..., center_rewards: Any = ..., input: Any = ...,
    freeze_backbone: Any = ..., whole_rankings: Any = ..., length_head: Any = ..., length_weight: Any = ...,
    noise_rate: Any = ..., review_warmup: Any = ..., off_topic_pairs: Any = ..., ratings: Any = ...,
    rating_weights: Any = ..., stage: Any = ..., heads: Any = ..., attributes: Any = ..., context_column: Any = ...,
    user_column: Any = ..., train_backbone: Any = ..., feature_cache: Any = ..., head_learning_rate: Any = ...,
    router_entropy: Any = ..., consensus_rate: Any = ..., router_temperature: Any = ..., critique_weight: Any = ...,
    own_critiques: Any = ..., max_critique_tokens: Any = ..., head: Any = ..., separator: Any = ...,
    aggregate: Any = ..., rationales: Any = ..., loss: Any = ..., **settings: Any,
) -> Run:
    """Train a reward model of any `kind`. `settings` are the flags of `train-rm`, with underscores."""

def winrate(
    reward: Any = None, data: Any = None, output: str | PathLike[str] | None = None, *,
    columns: Mapping[str, str] | str = ..., labels: Mapping[str, str] | str = ...,
    decimal: Literal['point', 'comma'] | None = None, encoding: str | None = None,
    quoting: Literal['csv', 'none'] | None = None, skip_bad_rows: bool = False, dry_run: bool = False,
    overwrite: bool = False, chat_template_file: str | PathLike[str] | None = None,
    chat_template_kwargs: Mapping[str, Any] | str | None = None, top_p: float = 1.0, top_k: int | None = None,
    stop: Sequence[str] | str | None = ..., include_stop: bool = False, max_new_tokens: int | None = None,
    temperature: float = 1.0, seed: int = 0, batch_size: int = 64, max_length: int | None = None,
    precision: Literal['auto', 'fp32', 'bf16'] = 'auto', device: Any = None, trust_remote_code: bool = False,
    environment: Any = None, environment_options: Mapping[str, Any] | str | None = None, tools: Any = ...,
    max_turns: int = 20, max_episode_tokens: int | None = None, tool_timeout: float = 30.0, max_tool_output: int = 8000,
    environment_timeout: float = 600.0, concurrent_episodes: int = 256, model: Any = None, baseline: Any = None,
    replies: Any = None, baseline_replies: Any = None,
) -> Result:
    """How often `reward` prefers `model` to `baseline`. Either may be a file of `replies` or `baseline_replies`."""
