"""One config file, run by TRL's own script and by us."""

import importlib
import json
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import transformers
import trl
import yaml
from datasets import load_dataset

import rewardkit as rk

#: The ids of every batch that `checksum` has scored.
SAMPLED = []


def checksum(completion_ids, **columns):
    SAMPLED.append(completion_ids)
    return [sum(ids) % 401 / 100 for ids in completion_ids]


def short(completion_ids, applies, **columns):
    return [-len(ids) / 10 if is_its_row else None for ids, is_its_row in zip(completion_ids, applies, strict=True)]


def write_config(folder, rows, **keys):
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {"dataset_name": str(folder / "data"), "output_dir": str(folder / "theirs"), "use_cpu": True}
    common |= {"bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    (folder / "config.yaml").write_text(yaml.safe_dump(common | keys))
    return folder / "config.yaml"


def ours(trainer, config, **flags):
    SAMPLED.clear()
    output = Path(config).parent / "ours"
    if trainer == "reward":
        return rk.train_rm(config=config, output=output, **flags)
    return rk.align(trainer, config=config, output=output, report_samples=0, **flags)


def theirs(trainer, config):
    """TRL's log of each step. Online, it is given the samples of our last run, in place of its own."""
    batches = iter(list(SAMPLED))
    lines = []
    log = transformers.Trainer.log

    def noting(self, logs, *arguments):
        lines.append(dict(logs))
        log(self, logs, *arguments)

    with ExitStack() as patches:
        patches.enter_context(patch.object(transformers.Trainer, "log", noting))
        patches.enter_context(patch.object(transformers.Trainer, "create_model_card"))
        patches.enter_context(
            patch.object(trl.GRPOTrainer, "_generate_single_turn", lambda *_: (next(batches), None, None))
        )
        patches.enter_context(patch.object(trl.RLOOTrainer, "_generate_single_turn", lambda *_: next(batches)))
        if trainer == "orpo":
            _orpo(config)
        else:
            script = importlib.import_module(f"trl.scripts.{trainer}")
            script.main(*script.make_parser().parse_args_and_config(["--config", str(config)]))
    return [line for line in lines if "loss" in line]


def _orpo(config):
    """TRL has no script for it."""
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    parser = trl.TrlParser((trl.ScriptArguments, ORPOConfig, trl.ModelConfig))
    data, arguments, model = parser.parse_args_and_config(["--config", str(config)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.model_name_or_path)
    rows = load_dataset(data.dataset_name, split="train")
    trainer = ORPOTrainer(model.model_name_or_path, arguments, train_dataset=rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
