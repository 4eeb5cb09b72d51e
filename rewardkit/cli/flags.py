"""Commands whose flags, and whose `--config` keys, are the fields of a settings class."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import Any, Literal, get_args, get_origin

import click
from click.core import ParameterSource
from pydantic.fields import FieldInfo

from rewardkit.cli.help import MAIN_FLAGS, GroupedCommand, HintingCommand
from rewardkit.commands.config import read_config
from rewardkit.core.errors import InputError
from rewardkit.core.loading.registry import plug_in_fields
from rewardkit.core.settings import PythonOnly, Repeatable, Settings, Variants

FIRST = ("kind", "model", "data", "eval_data", "reward", "benchmark", "recorded", "output")
# The last of a repeated flag counts, as usual. These could be meant as a sum, so they are refused instead.
REWARDS = ("reward", "monitor", "appeal")
_METAVARS = {int: "N", float: "X"}


def _note(field: FieldInfo) -> str:
    if field.is_required():
        return "  [required]"
    default = {True: "on", False: "off"}[field.default] if isinstance(field.default, bool) else field.default
    default = getattr(default, "__name__", default)  # a plug-in's function
    return "" if default in (None, {}, []) else f"  [default: {default}]"


def _option(name: str, field: FieldInfo) -> click.Option:
    """Values stay text: the settings class reads them, so flags, YAML and Python get the same checks."""
    flag = name.replace("_", "-")
    help = f"{field.description or ''}{_note(field)}"
    if field.annotation is bool:
        return click.Option([f"--{flag}/--no-{flag}"], default=None, help=help)
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    metavar = f"{{{','.join(choices)}}}" if choices else next((_METAVARS[k] for k in kinds if k in _METAVARS), "TEXT")
    metavar = "|".join(["N", *choices]) if choices and int in kinds else metavar
    if choices and bool in kinds:  # a switch that may also name a choice. Alone, it means the first
        return click.Option([f"--{flag}"], is_flag=False, flag_value=choices[0], metavar=f"[{metavar}]", help=help)
    multiple = Repeatable in field.metadata or name in REWARDS
    return click.Option([f"--{flag}"], multiple=multiple, metavar=metavar, help=help)


def _fields_of_all(variants: Variants[Any]) -> dict[str, FieldInfo]:
    """A setting that is not the same in all variants says whose it is."""
    fields: dict[str, FieldInfo] = {}
    for name in dict.fromkeys(name for settings in variants.classes.values() for name in settings.model_fields):
        takers = {choice: variants.classes[choice].model_fields[name] for choice in variants.taking(name)}
        meanings: dict[tuple[str | None, str], list[str]] = {}
        for choice, field in takers.items():
            meanings.setdefault((field.description, _note(field)), []).append(choice)
        fields[name] = field = copy(next(iter(takers.values())))
        if name == variants.key:
            field.annotation = Literal[tuple(variants.classes)]
        elif len(meanings) > 1 or len(takers) < len(variants.classes):
            field.description = " ".join(f"({', '.join(who)}) {text}{note}" for (text, note), who in meanings.items())
            field.default = None
    return fields


class _VariantsCommand(GroupedCommand):
    """It has the flags of every built-in variant, and gains those of a plug-in when one is chosen."""

    def __init__(self, variants: Variants[Any], *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.variants = variants

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        key = self.variants.key
        chooser = click.Command(None, params=[click.Option([f"--{key}"]), click.Option(["--config"])])
        flags = chooser.make_context(None, list(args), ignore_unknown_options=True, resilient_parsing=True).params
        config = ctx.meta["config"] = read_config(flags["config"])
        if choice := flags[key] or config.values.get(key):
            known = {parameter.name for parameter in self.params}
            for name, field in self.variants.resolve(choice).model_fields.items():
                if name not in known and PythonOnly not in field.metadata:
                    self.params.append(_option(name, field))
        return super().parse_args(ctx, args)


def settings_command(
    words: str,
    summary: str,
    settings: type[Settings] | Variants[Any],
    run: Callable[..., None],
    positional: Sequence[str] = (),
    is_brief: bool = False,
) -> click.Command:
    every = _fields_of_all(settings) if isinstance(settings, Variants) else settings.model_fields
    fields = {key: field for key, field in every.items() if PythonOnly not in field.metadata}
    order = sorted(fields, key=lambda key: FIRST.index(key) if key in FIRST else len(FIRST))
    arguments = [
        click.Argument([key], nargs=-1 if Repeatable in fields[key].metadata else 1, required=True)
        for key in positional
    ]
    # `align` and `train-rm` apply a config themselves, as it may be TRL's.
    takes_config = words == "train-rm" or words.startswith("align ")
    whose = "these settings, or a TRL config" if takes_config else "these settings"
    config = click.Option(["--config"], metavar="FILE", help=f"A YAML file of {whose}. Flags override it.")

    def callback(config: str | None, **flags: Any) -> None:
        context = click.get_current_context()
        source = context.get_parameter_source
        given = {key: value for key, value in flags.items() if source(key) is ParameterSource.COMMANDLINE}
        for key in REWARDS:
            if len(given.get(key, ())) > 1:
                raise InputError(f"--{key} is given twice. To add rewards, write '{{type: sum, members: [A, B]}}'.")
        given |= {key: False for key in switches if given.pop(f"no_{key}", False)}
        values = {key: _unwrapped(value) for key, value in given.items()}
        if takes_config:
            values["config"] = context.meta.get("config", config)
        else:
            values = read_config(config).values | values
            settings.parse(values, words)
        run(**values)

    options = [_option(key, fields[key]) for key in order if key not in positional]
    switches = [option.name for option in options if option.name and str(option.metavar).startswith("[")]
    options += [click.Option([f"--no-{key.replace('_', '-')}"], is_flag=True, hidden=True) for key in switches]
    parameters = [*arguments, *options, config]
    if "learning_rate" not in fields:  # only commands that train have enough flags to need groups
        return HintingCommand(words.split()[-1], params=parameters, callback=callback, help=summary)
    if isinstance(settings, Variants):
        return _VariantsCommand(settings, words.split()[-1], params=parameters, callback=callback, help=summary)
    main_flags = _main_flags(settings) if is_brief else None
    return GroupedCommand(words.split()[-1], params=parameters, callback=callback, help=summary, main_flags=main_flags)


def _main_flags(settings: type[Settings]) -> set[str]:
    """With all that is required, and all that a plug-in adds."""
    required = {name for name, field in settings.model_fields.items() if field.is_required()}
    of_agents = {"environment", "tools"} if "max_staleness" in settings.model_fields else set()
    return set(MAIN_FLAGS.split()) | of_agents | required | plug_in_fields(settings)


def _unwrapped(value: Any) -> Any:
    return value if not isinstance(value, tuple) else value[0] if len(value) == 1 else list(value)
