"""One small run of each trainer. As a script, this is what a launcher starts."""

import json
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import factual_jobs
import guided_jobs
import tiny

import rewardkit as rk
from rewardkit.engine.models import weight_files

RECIPE_FOLDER = Path(__file__).parents[2] / "alignment"
ONLINE = {"reward": "tiny:vowels", "max_new_tokens": 3, "kl_target": 0.1, "kl_horizon": 50}
ROUNDS = {"rounds": 6, "reuse_prompts": True, "max_new_tokens": 3}
LEAN = {"activation_checkpointing": True, "offload_optimizer": True}
JOBS = {
    "reward": ("train-rm", {}),
    "reward-lora": ("train-rm", {"lora_rank": 2}),
    "mixture": ("train-rm", {"kind": "mixture", "heads": 2, "train_backbone": True}),
    "mixture-frozen": ("train-rm", {"kind": "mixture", "heads": 2}),
    "critique": ("train-rm", {"kind": "critique", "own_critiques": 0.34, "rows": tiny.critiqued_pairs}),
    "process": ("train-rm", {"kind": "process", "rows": tiny.labelled_steps}),
    "regression": ("train-rm", {"kind": "regression", "rows": tiny.rated_responses}),
    "reward-probe": ("train-rm", {"freeze_backbone": True}),
    "sft": ("sft", {}),
    "dpo": ("dpo", {}),
    "dpo-lora": ("dpo", {"lora_rank": 2}),
    "rpo-lean": ("rpo", {**LEAN, "offload_frozen": True}),
    "ppo": ("ppo", {**ONLINE, "critic": "policy", "critic_warmup": 1}),
    "ppo-shared": ("ppo", {**ONLINE, "update_epochs": 2, "minibatches": 1}),
    "ppo-lora": ("ppo", {**ONLINE, "lora_rank": 2, "critic": "policy"}),
    "p3o": ("p3o", ONLINE),
    "kto": ("kto", {}),
    "grpo": ("grpo", {**ONLINE, "group_size": 3, "entropy_share": 0.6, "averaging": "tokens"}),
    "nash-md": ("nash-md", ONLINE),
}

#: For each recipe file that `align` takes: its algorithm, and settings under which all of its parts have work to do.
#: A model is named by its role, as in "<classifier>".
RECIPES = {
    "prime": (f"{RECIPE_FOLDER}/prime.py:Prime", {**ONLINE, "beta": 0.05, "reward": "checking:is_even"}),
    "laser": (
        f"{RECIPE_FOLDER}/laser.py:Laser",
        {**ONLINE, "reward": "checking:is_even", "model": "<terse model>", "learning_rate": 0.005}
        | {"beta": 0.05, "reward_token": "<pad>", "reward_scale": 1, "blend_after": 1},
    ),
    "tango": (
        f"{RECIPE_FOLDER}/tango.py:Tango",
        {**ONLINE, "reward": "checking:is_even", "group_size": 3, "marks_decay": 0.5}
        | {"verifier": "<step checker>", "verifier_tokens": 2, "verifier_warmup": 1, "verifier_every": 2},
    ),
    "apl": (
        f"{RECIPE_FOLDER}/apl.py:Apl",
        {**ROUNDS, "attacker": "<language model that stops>", "attacker_prompt": "{request}", "min_similarity": 0},
    ),
    "cream": (
        f"{RECIPE_FOLDER}/cream.py:Cream",
        {**ROUNDS, "base_model": "<other language model>", "learn_reverse": True},
    ),
    "cyclealign": (f"{RECIPE_FOLDER}/cyclealign.py:CycleAlign", {**ROUNDS, "judge": "ranking_judge:Swayed"}),
    "upo": (f"{RECIPE_FOLDER}/upo.py:Upo", {**ROUNDS, "reward": "tiny:vowels", "estimator": "<classifier>"}),
    "dr-irl": (
        f"{RECIPE_FOLDER}/dr_irl.py:DrIrl",
        {**ONLINE, "reward": None, "reward_warmup": 1, "encoder": "<encoder>"},
    ),
    "ruscarl": (f"{RECIPE_FOLDER}/ruscarl.py:RuscaRL", guided_jobs.RUSCARL),
    "critique-grpo": (f"{RECIPE_FOLDER}/critique_grpo.py:CritiqueGrpo", guided_jobs.CRITIQUE),
    "spark": (f"{RECIPE_FOLDER}/spark_coevolve.py:Spark", guided_jobs.SPARK),
    "oreo": (f"{RECIPE_FOLDER}/oreo.py:Oreo", {"reward": "tiny:vowels", "beta": 0.5, "kl_weight": 1}),
    "value-head": ("value_losses:Settings", {"rows": tiny.labelled_steps, "critic_learning_rate": 0.05}),
    "oreo-lora": (f"{RECIPE_FOLDER}/oreo.py:Oreo", {"reward": "tiny:vowels", "critic": "shared", "lora_rank": 2}),
    "aligndistil": (
        f"{RECIPE_FOLDER}/aligndistil.py:AlignDistil",
        {"teacher": "<other language model>", "reverse_teacher": "<language model>", "max_new_tokens": 3},
    ),
    "nlpo": (
        f"{RECIPE_FOLDER}/nlpo.py:Nlpo",
        {**ONLINE, "top_p": 0.001, "min_tokens": 3, "refresh_every": 2, "update_epochs": 1},
    ),
    "fspo": (f"{RECIPE_FOLDER}/fspo.py:Fspo", factual_jobs.FSPO),
    "gepo": (f"{RECIPE_FOLDER}/gepo.py:Gepo", {"rows": factual_jobs.groups, "beta": 1}),
    "labeler": ("grpo", {**ONLINE, "reward": "<classifier>", "labeler": "tiny:vowels", "label_budget": 16}),
}


def run(job, model, output, **changes):
    """Eleven rows in fives, so an epoch ends on one row. A large epsilon lets a wrongly scaled gradient show."""
    command, settings = (JOBS | RECIPES)[job]
    settings = dict(settings)
    rows = settings.pop("rows", tiny.pairs)
    settings = {
        "data": rows(11),
        "eval_data": rows(5, seed=1),
        "output": output,
        "batch_size": 5,
        "max_steps": 6,
        "eval_every": 3,
        "learning_rate": 0.02,
        "adam_epsilon": 0.1,
        "weight_decay": 0.01,
        "max_grad_norm": 0.5,
        **({} if command == "train-rm" else {"report_samples": 1}),
        **settings,
        "model": model,
        **changes,
    }
    return rk.train_rm(**settings) if command == "train-rm" else rk.align(command, **settings)


def sigterm_after(step):
    """Only the main process calls back, so only it gets the signal."""
    return lambda metrics: metrics["step"] == step and os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    tiny.economise()
    for order in json.loads(Path(sys.argv[1]).read_text()):
        weight_files.SHARD_BYTES = order.pop("shard_bytes", weight_files.SHARD_BYTES)
        if stop := order.pop("stop_after", None):
            with suppress(rk.StoppedError):
                run(**order, callbacks=[sigterm_after(stop)])
        elif command := order.pop("call", None):
            getattr(rk, command)(**order)
        else:
            run(**order)
