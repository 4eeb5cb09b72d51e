"""DeepSpeed's ZeRO-2 and ZeRO-3, with an engine for each trained model. Frozen models are sharded by FSDP2."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import deepspeed
import torch
from deepspeed import utils as ds
from torch import Tensor, nn

from rewardkit.engine.distributed.context import DistributedContext
from rewardkit.engine.distributed.strategies.fsdp import Fsdp
from rewardkit.engine.distributed.strategies.optimizers import STATE_KEYS, make_optimizer
from rewardkit.engine.distributed.strategies.replicated import Stored, Strategy, threads_for_update
from rewardkit.engine.models.sharded_module import ShardedModule, shape_of, trained_weights
from rewardkit.engine.settings import BUCKET_WEIGHTS, TrainSettings


class Zero(Strategy):
    in_lockstep = True

    def __init__(self, distributed: DistributedContext, precision: str, stage: int) -> None:
        super().__init__(distributed, precision)
        self.stage = stage
        self.dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._frozen = Fsdp(distributed, precision)
        self._engines: dict[ShardedModule, Any] = {}
        self._optimizers: dict[nn.Parameter, torch.optim.Optimizer] = {}
        self._awaiting_update: set[ShardedModule] = set()
        warnings.filterwarnings("ignore", "`torch.distributed.*is deprecated", FutureWarning)  # DeepSpeed's own calls
        ds.logger.setLevel(logging.ERROR)
        deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)

    def shard(self, module: nn.Module) -> None:
        if self.stage == 2:
            return
        deepspeed.zero.Init(module=module, dtype=self.dtype)
        if isinstance(module, ShardedModule):
            for weight in module.loose_weights():
                deepspeed.zero.register_external_parameter(module, weight)
            module.is_sharded = True
            self.distributed.register_sharded(module)
        else:
            ds.set_z3_leaf_module(module, True)
            module.register_forward_pre_hook(_require_input_gradient)

    def shard_frozen(self, module: nn.Module, offload: bool) -> None:
        self._frozen.shard_frozen(module, offload)

    def start(self, models: Sequence[tuple[ShardedModule, float]], settings: TrainSettings) -> None:
        self._updates_on_host = settings.offload_optimizer and self.distributed.device.type != "cpu"
        self._state_keys = STATE_KEYS[settings.optim]
        for model, rate in models:
            weights = list(trained_weights(model).values())
            optimizer = make_optimizer([(weights, rate)], settings)
            self._optimizers |= dict.fromkeys(weights, optimizer)
            config = self._config(settings, sum(math.prod(shape_of(weight)) for weight in weights))
            self._engines[model] = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
            # ZeRO-2 looks for each group's state once, after the first group's step, so it must all be there.
            for flat in (flat for group in optimizer.param_groups for flat in group["params"] if self.stage == 2):
                moments = {key: torch.zeros_like(flat) for key in self._state_keys}
                optimizer.state[flat] = {"step": flat.new_zeros(()), **moments} if moments else {}
            model.eval()
            model.entry = self._entry(model)

    def step(self, rate_factor: float) -> list[float]:
        norms = []
        for model, engine in self._engines.items():
            if model in self._awaiting_update:
                for group in engine.optimizer.param_groups:
                    group["lr"] = group["peak_lr"] * rate_factor
                with threads_for_update(self._updates_on_host):
                    engine.step()
                norms.append(float(engine.get_global_grad_norm()) if engine.was_step_applied() else math.inf)
        self._awaiting_update.clear()
        return norms

    def full_tensor(self, weight: Tensor) -> Tensor:
        if weight in self._optimizers:
            return ds.safe_get_full_fp32_param(weight)
        with deepspeed.zero.GatheredParameters(weight):
            return weight.detach().clone()

    def full_frozen_tensor(self, weight: Tensor) -> Tensor:
        return self._frozen.full_tensor(weight)

    def optimizer_state(self, weight: nn.Parameter) -> dict[str, Tensor]:
        steps = [state["step"] for state in self._optimizers[weight].state.values() if state]
        if not steps or not steps[0]:
            return {}
        return {"step": steps[0], **{key: ds.safe_get_full_optimizer_state(weight, key) for key in self._state_keys}}

    def assign(self, weight: Any, full: Tensor) -> None:
        self._set(weight, full, None)
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.copy_(full)

    def restore(self, stored: Stored) -> None:
        for weight in self._optimizers:
            self._set(weight, stored(weight, ""), None)
        # A step of size zero makes the optimiser's state, and copies the restored weights into the model.
        for model in self._engines:
            (model.idle_pass().sum() * 0).backward()
        self.step(0.0)
        for weight, optimizer in self._optimizers.items():
            step = stored(weight, "step")
            for state in filter(None, optimizer.state.values()):
                state["step"].fill_(0 if step is None else float(step))
            for key in () if step is None else self._state_keys:
                self._set(weight, stored(weight, key), key)

    def close(self) -> None:
        for model, engine in self._engines.items():
            model.entry = None
            engine.destroy()
        self._engines = {}
        self._optimizers = {}

    def _set(self, weight: nn.Parameter, full: Any, moment: str | None) -> None:
        if self.stage == 2:
            if moment:
                ds.safe_set_full_optimizer_state(weight, full, moment)
            else:
                ds.safe_set_full_fp32_param(weight, full)
            return
        # ZeRO-3's setter for full tensors fails on a size that the processes do not divide.
        size = math.ceil(full.numel() / self.distributed.size)
        shard = full.flatten()[size * self.distributed.rank :][:size]
        shard = nn.functional.pad(shard, (0, size - len(shard)))
        if moment:
            ds.safe_set_local_optimizer_state(weight, shard, moment)
        else:
            ds.safe_set_local_fp32_param(weight, shard)

    def _entry(self, model: ShardedModule) -> Callable[..., Any]:
        def entry(*args: Any, **kwargs: Any) -> Any:
            if model.is_sharded:
                self.distributed.await_turn(model)
            if torch.is_grad_enabled():
                self._awaiting_update.add(model)
            return self._engines[model](*args, **kwargs)

        return entry

    def _config(self, settings: TrainSettings, weights: int) -> dict[str, Any]:
        bucket = min(BUCKET_WEIGHTS, weights)
        zero: dict[str, Any] = {"stage": self.stage, "reduce_bucket_size": bucket, "allgather_bucket_size": 2 * bucket}
        if self.stage == 3:
            zero |= {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
        if settings.offload_optimizer:
            zero["offload_optimizer"] = {"device": "cpu", "pin_memory": self.distributed.device.type == "cuda"}
        return {
            "zero_optimization": zero,
            "train_micro_batch_size_per_gpu": 1,
            "managed_gradient_accumulation": False,
            "gradient_clipping": settings.max_grad_norm,
            "bf16": {"enabled": self.precision == "bf16", "check_grad_overflow": True},
            "data_types": {"grad_accum_dtype": "fp32"},
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
        }


def _require_input_gradient(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """DeepSpeed frees a block when its input's gradient is done. Under LoRA the first block's input has none."""
    states, *rest = inputs
    return inputs if states.requires_grad or not torch.is_grad_enabled() else (states.detach().requires_grad_(), *rest)
