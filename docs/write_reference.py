"""Writes reference.md from the settings classes, the commands and the public functions."""

import inspect
import re
from collections import defaultdict
from pathlib import Path
from typing import Literal, get_args, get_origin

import click

import rewardkit as rk
from rewardkit.cli.commands import every_command
from rewardkit.core import trl_keys
from rewardkit.core.loading.specs import SPEC_TYPES

OPENING = """# Reference

Written by `python docs/write_reference.py`. Each flag is also a key of `--config FILE.yaml`,
and with underscores a keyword of the command's function. A switch is turned off as `--no-name`.
"""


def cell(text):
    return str(text).replace("|", r"\|").replace("<", "&lt;").replace("\n", r"\n").replace("  [", " [")


def flags(command):
    options = [it for it in command.params if isinstance(it, click.Option) and it.name != "config"]
    return {f"`{it.opts[0]}{f' {it.metavar}' if it.metavar else ''}`".replace(",", ", "): it.help for it in options}


def table(rows):
    lines = [f"| {flag} | {cell(meaning)} |" for flag, meaning in rows.items()]
    return ["| Flag | Meaning |", "|---|---|", *lines, ""] if lines else []


def usual(group, least):
    """The flags that mean the same in at least that share of a group of commands."""
    takers = defaultdict(int)
    for command in group:
        for row in flags(command).items():
            takers[row] += 1
    return dict(row for row, count in takers.items() if count > least * len(group))


def of_commands():
    every = dict(every_command())
    trainers = [it for it in every.values() if "`--lora-rank N`" in flags(it)]
    online = [it for it in trainers if "`--update-epochs N`" in flags(it)]
    shared = {"Data": {flag: it for flag, it in usual(every.values(), 0.8).items() if "overwrite" not in flag}}
    for title, group in (("Training", trainers), ("Online training", online)):
        above = {row for rows in shared.values() for row in rows.items()}
        shared[title] = dict(row for row in usual(group, 0.5).items() if row not in above)
    yield "## Shared flags\n"
    for title, rows in shared.items():
        yield from (f"### {title}\n", *table(rows))
    yield "## Commands\n"
    first_taker = {}
    for name, command in every.items():
        own = flags(command)
        links = []
        for title, rows in shared.items():
            if sum(own.get(flag) == it for flag, it in rows.items()) > len(rows) / 2:
                absent = ", ".join(re.sub(" .*", "`", flag) for flag in rows if flag not in own)
                links.append(f"[{title}](#{title.lower().replace(' ', '-')})" + f" (without {absent})" * bool(absent))
                own = {flag: it for flag, it in own.items() if rows.get(flag) != it}
        places = "".join(f" {it.name.upper()}" for it in command.params if isinstance(it, click.Argument))
        yield f"### `{name}{places}`\n"
        yield " ".join(command.help.split()) + f" Shared flags: {'; '.join(links)}." * bool(links) + "\n"
        repeated = defaultdict(list)
        for flag, meaning in list(own.items()):
            if (taker := first_taker.setdefault((flag, meaning), name)) != name and "[required]" not in meaning:
                repeated[taker].append(re.sub(" .*", "`", flag))
                del own[flag]
        yield from table(own)
        if repeated:
            yield " ".join(f"As in `{taker}`: {', '.join(same)}." for taker, same in repeated.items()) + "\n"


def option(name, field):
    kinds = (field.annotation, *get_args(field.annotation))
    choices = [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    notes = [" / ".join(choices)] * bool(choices) + ["required"] * field.is_required()
    if not field.is_required() and field.default not in (None, {}, []):
        notes.append(f"default `{str(field.default).lower() if isinstance(field.default, bool) else field.default}`")
    return f"`{field.alias or name}`" + f" ({'; '.join(notes)})" * bool(notes)


def of_specs():
    yield "## Specs\n\nEvery type takes `name`. [Rewards](rewards.md#specs) says where each is explained.\n"
    yield "| `type` | Options |\n|---|---|"
    for kind in SPEC_TYPES.built_in:
        spec = SPEC_TYPES[kind]
        own = [option(name, it) for name, it in spec.model_fields.items() if name != "name"]
        yield f"| `{kind}` | {cell(', '.join(own))} |"


def of_python():
    yield "\n## Python\n\n| `rewardkit.` | Is |\n|---|---|"
    for name in rk.__all__:
        if callable(found := getattr(rk, name)):
            parameters = [] if inspect.isclass(found) else inspect.signature(inspect.unwrap(found)).parameters.values()
            plain = inspect.Signature([it.replace(annotation=it.empty) for it in parameters])
            summary = " ".join((inspect.getdoc(found) or "").split("\n\n")[0].split())
            yield f"| `{name}{'' if inspect.isclass(found) else plain}` | {cell(summary)} |"


def of_trl():
    yield "\n## TRL's keys\n"
    yield "What [a TRL config](from-trl.md) becomes. A key with no equivalent is accepted only at its default.\n"
    yield "| TRL | Trainers | Here |\n|---|---|---|"
    alike = defaultdict(list)
    for name, key in trl_keys.KEYS.items():
        trainers = "all" if set(key.trainers) == set(trl_keys.TRAINERS) else ", ".join(key.trainers)
        here = f"`{key.setting}`" if key.setting else "No equivalent"
        alike[trainers, f"{here}. {key.advice}" if key.advice else here].append(f"`{name}`")
    yield from (f"| {', '.join(names)} | {trainers} | {cell(here)} |" for (trainers, here), names in alike.items())
    yield from (f"| `{name}` | all | The environment variable `{it}` |" for name, it in trl_keys.VARIABLES.items())
    ignored = ", ".join(f"`{pattern}`" for pattern in trl_keys._NO_EFFECT.split())
    yield f"\nThese are accepted, and have no effect here: {ignored}."


def reference():
    return "\n".join([OPENING, *of_commands(), *of_specs(), *of_python(), *of_trl(), ""])


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference())
