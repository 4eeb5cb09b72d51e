"""`--help`, with a command's flags in groups. For `align`, it shows the main ones, and `--help-all` the rest."""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import click

from rewardkit.core import trl_keys
from rewardkit.core.settings import as_flag
from rewardkit.engine.templates.settings import TemplateSettings
from rewardkit.generation.settings import GeneratorSettings
from rewardkit.preference.settings import DataSettings
from rewardkit.rollouts.episodes.settings import EPISODE_SETTINGS

METHOD = "Method"
#: A flag is in the first group that names it, and otherwise in `METHOD`.
GROUPS = {
    "Model and data": "config kind model revision tokenizer data eval_data output overwrite trust_remote_code",
    METHOD: "",
    "Episodes": " ".join(EPISODE_SETTINGS),
    "A reward model that learns": "labeler label_budget label_replays reward_learning_rate",
    "Optimisation": "learning_rate batch_size epochs max_steps schedule min_rate_ratio warmup_steps warmup_ratio "
    "warmup_from_zero optim weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm lora_rank lora_alpha "
    "lora_targets lora_dropout router_aux_loss_coef shuffle seed",
    "Evaluation and logs": "eval_fraction eval_every max_eval_rows eval_samples eval_temperature early_stopping "
    "early_stopping_metric monitor on_alarm report_samples save_every keep_checkpoints track push_to_hub",
    "Sampling engine": " ".join([*GeneratorSettings.model_fields, "max_engine_gap importance_cap max_staleness"]),
    "Memory and scale": "dry_run precision strategy micro_batch_tokens activation_checkpointing "
    "device_memory offload_optimizer offload_frozen load_in_4bit shared_prefix reference_cache "
    "shard_group_size token_cache plan_processes plan_device",
    "Reading and rendering": " ".join(
        [
            *DataSettings.model_fields,
            *TemplateSettings.model_fields,
            "max_length max_prompt_length truncation whole_text chat_template template_date",
        ]
    ),
}
#: What the short help of an algorithm shows, of the flags that it has.
MAIN_FLAGS = (
    "config model data eval_data output learning_rate batch_size max_steps lora_rank dry_run group_size "
    "max_new_tokens beta reward loss advantage critic rounds optimizer variant eta flip_rate all_turns per_token "
    "liked_weight disliked_weight teacher jsd_beta"
)


class HintingCommand(click.Command):
    """A flag of TRL's gets its true equivalent, where click would offer the nearest spelling."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            names = [parameter.name or "" for parameter in self.params]
            name = error.option_name.lstrip("-").replace("-", "_")
            if name in names or not (hint := trl_keys.hint(name, names)):
                raise
            flags = re.sub(r"(?<!TRL's )`(\w+)`", lambda word: as_flag(word[1]) if word[1] in names else word[0], hint)
            raise click.UsageError(f"No such option '{error.option_name}'.{flags}", ctx) from None


class GroupedCommand(HintingCommand):
    """With `main_flags`, `--help` shows only those."""

    def __init__(self, *arguments: Any, main_flags: Collection[str] | None = None, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.main_flags = main_flags

    def get_params(self, ctx: click.Context) -> list[click.Parameter]:
        help_all = click.Option(["--help-all"], is_flag=True, is_eager=True, expose_value=False, callback=_show_all)
        return [*super().get_params(ctx), help_all]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = [parameter for parameter in self.params if isinstance(parameter, click.Option)]
        shows_all = self.main_flags is None or ctx.meta.get("shows_all_flags")
        shown = [option for option in options if shows_all or option.name in (self.main_flags or ())]
        rows = defaultdict(list)
        for option in shown:
            group = next((title for title, names in GROUPS.items() if option.name in names.split()), METHOD)
            rows[group].append(option.get_help_record(ctx) or ("", ""))
        for title in filter(rows.get, GROUPS):
            with formatter.section(title):
                formatter.write_dl(rows[title])
        if not shows_all:
            formatter.write_paragraph()
            formatter.write_text(f"--help-all shows {len(options) - len(shown)} more flags.")


def _show_all(ctx: click.Context, _: click.Parameter, is_asked: bool) -> None:
    if is_asked:
        ctx.meta["shows_all_flags"] = True
        click.echo(ctx.get_help())
        ctx.exit()
