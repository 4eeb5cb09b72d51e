"""One config file, run for ten steps by TRL's own script and by us: the largest differences in loss and gradient norm.

python benchmarks/trl_losses.py WORKLOADS [--model MODEL] [--trainers dpo,reward,grpo]

Both read the same rows in the same order. In GRPO, TRL is given our samples.
"""

import argparse
import json
import logging
import sys
import tempfile
from pathlib import Path

import transformers

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "support"))
import trl_scripts

STEPS = {"max_steps": 10, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "warmup_steps": 2}
STEPS |= {"lr_scheduler_type": "cosine", "activation_checkpointing": False}
OFFLINE = {"train_sampling_strategy": "sequential", "max_length": 160}
KEYS = {
    "dpo": OFFLINE | {"learning_rate": 5e-6},
    "reward": OFFLINE | {"learning_rate": 2e-5},
    "grpo": {
        **{"num_generations": 4, "max_completion_length": 24, "beta": 0.04, "shuffle_dataset": False},
        **{"reward_funcs": ["trl_scripts.checksum"], "learning_rate": 5e-6},
    },
}


def classifier(model: str, folder: Path) -> str:
    """Each library would draw a new head in its own way."""
    transformers.set_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(
        model, num_labels=1, dtype="float32"
    ).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return str(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--trainers", default=",".join(KEYS))
    arguments = parser.parse_args()
    logging.getLogger("rewardkit").setLevel("ERROR")
    lines = (arguments.workloads / "dialogue.jsonl").read_text().splitlines()
    # Short ones, of which some still pass max_length.
    pairs = [json.loads(line) for line in lines if len(line) < 900][:80]
    for trainer in arguments.trainers.split(","):
        with tempfile.TemporaryDirectory() as folder:
            model = classifier(arguments.model, Path(folder, "start")) if trainer == "reward" else arguments.model
            rows = [{"prompt": pair["prompt"]} for pair in pairs] if trainer == "grpo" else pairs
            config = trl_scripts.write_config(Path(folder), rows, model_name_or_path=model, **STEPS, **KEYS[trainer])
            run = trl_scripts.ours(trainer, config)
            steps = list(zip(run.metrics, trl_scripts.theirs(trainer, config), strict=True))
            loss = max(abs(ours["loss"] - theirs["loss"]) for ours, theirs in steps)
            norm = max(abs(ours["grad_norm"] / theirs["grad_norm"] - 1) for ours, theirs in steps)
            losses = " ".join(f"{ours['loss']:.4f}" for ours, _ in steps)
            print(f"{trainer}: losses within {loss:.1e}, gradient norms within {norm:.1e} (relative). Ours: {losses}")
            print(f"{trainer}: {run.data['notes']}", flush=True)


if __name__ == "__main__":
    main()
