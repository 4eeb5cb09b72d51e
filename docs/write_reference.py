"""Writes reference.md and the pages of reference/, from the commands, the settings classes and the public names.

With --missing, it lists the public names and options that the source does not explain.
"""

import ast
import importlib
import inspect
import re
import runpy
import sys
import textwrap
from collections import defaultdict
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, NamedTuple, Union, get_args, get_origin

import click

from rewardkit.cli.commands import every_command
from rewardkit.commands import api
from rewardkit.core import trl_keys
from rewardkit.core.loading.specs import SPEC_TYPES
from rewardkit.core.settings import PythonOnly
from rewardkit.reports import metrics

DOCS = Path(__file__).parent
SURFACE = runpy.run_path(str(DOCS.parent / "tests/surface.py"))
PUBLIC = {owner: set(items) for owner, items in SURFACE["of_python"]()}
COMMANDS = dict(every_command())
NOTICE = "<!-- Written by `python docs/write_reference.py`. Do not edit. -->\n"
OPENINGS = {
    "commands": """# Commands and flags

This page lists every command with its flags, and then [what each key of a TRL config becomes](#trls-keys). The rest of
the reference covers [reward specs](reference/specs.md), [metric keys](reference/metrics.md), the
[Python API](reference/python.md) and the [API for plug-ins](reference/extend.md).

Run a command as `rewardkit COMMAND`. `train-rm` and `align` also run by those names alone. Each flag is also a key of
`--config FILE.yaml`, and with underscores a keyword of the command's function. A switch is turned off as `--no-name`.
""",
    "specs": """# Reward specs

A spec describes a reward. `--reward` and `rk.load` take one as a dict, a YAML or JSON file, or text such as
`'{type: length, max: 200}'`. This page lists the options of each built-in `type`. Every type also takes `name`, which
is what the reward is called in reports. [Rewards](../rewards.md#specs) has the shorter forms, such as a model's folder,
and the type `file`, which reads another spec. Where a table gives no meaning for an option, see the type's guide.
""",
    "metrics": """# Metric keys

A run writes a line to `metrics.jsonl` for each step, and one to `evaluations.jsonl` for each evaluation. This page says
what each key of those lines means. A run logs only the keys that apply to its method.
""",
    "python": """# Python API

This page lists the public names of `rewardkit`, which the guides import as `rk`, and of its wrappers for other
libraries. Each command is a function, whose `**settings` are the command's flags with underscores: `--max-steps 10` is
`max_steps=10`. The names for plug-ins are in [`rewardkit.extend`](extend.md).
""",
    "extend": """# API for plug-ins

This page lists the names in `rewardkit.extend`, with which you write a loss, an advantage, an algorithm or a benchmark
of your own. [Adding a method](../adding-a-method.md) shows how. A class's public members are those listed under it or
its base classes, and any that a guide shows. The rest are private, and may change.
""",
}
#: The guide that explains each type of reward.
GUIDES = {
    "rewards": "model function sum gate",
    "methods": "by-task",
    "judges": "judge panel cascade corrected likelihood",
    "mixture": "mixture",
    "critique": "critique",
    "process": "process",
    "token-level": "value-head",
    "training": "implicit",
    "recipes": "self-reward",
    "ensembles": "ensemble pessimistic par calibrated",
    "steps": "step-judge",
    "elsewhere": "metric",
    "serving": "served vllm",
    "code": "code",
    "verifiers": "math instructions json tools think choice exact f1 regex length repetition",
    "integrity": "integrity",
}
TYPE_NAMES = {str: "text", int: "integer", float: "number", bool: "true or false", list: "list", dict: "mapping"}


def prose(text):
    """Escapes what Markdown would take for a tag or for emphasis, outside code."""
    escapes = {"<": "&lt;", "*": r"\*"}
    return re.sub(r"`[^`]+`|^ {4}.*|[<*]", lambda it: escapes.get(it[0], it[0]), text, flags=re.MULTILINE)


def cell(text):
    return prose(text).replace("|", r"\|").replace("\n", r"\n").replace("  [", " [")


def flags(command):
    options = [it for it in command.params if isinstance(it, click.Option) and it.name != "config"]
    return {f"`{it.opts[0]}{f' {it.metavar}' if it.metavar else ''}`".replace(",", ", "): it.help for it in options}


def table(rows):
    lines = [f"| {cell(flag)} | {cell(meaning)} |" for flag, meaning in rows.items()]
    return ["| Flag | Meaning |", "|---|---|", *lines, ""] if lines else []


def usual(group, least):
    """The flags that mean the same in at least that share of a group of commands."""
    takers = defaultdict(int)
    for command in group:
        for row in flags(command).items():
            takers[row] += 1
    return dict(row for row, count in takers.items() if count > least * len(group))


def heading(name):
    places = "".join(f" {it.name.upper()}" for it in COMMANDS[name].params if isinstance(it, click.Argument))
    return f"`{name}{places}`"


def link_to(name, page=""):
    return f"[`{name}`]({page}#{heading(name).strip('`').lower().replace(' ', '-')})"


def of_commands():
    yield OPENINGS["commands"]
    yield "| Command | What it does |\n|---|---|"
    yield from (f"| {link_to(name)} | {cell(' '.join(it.help.split()))} |" for name, it in COMMANDS.items())
    trainers = [it for it in COMMANDS.values() if "`--lora-rank N`" in flags(it)]
    online = [it for it in trainers if "`--update-epochs N`" in flags(it)]
    shared = {"Data": {flag: it for flag, it in usual(COMMANDS.values(), 0.8).items() if "overwrite" not in flag}}
    for title, group in (("Training", trainers), ("Online training", online)):
        above = {row for rows in shared.values() for row in rows.items()}
        shared[title] = dict(row for row in usual(group, 0.5).items() if row not in above)
    yield "\n## Shared flags\n\nMany commands take these. Each command below says which groups it takes.\n"
    for title, rows in shared.items():
        yield from (f"### {title}\n", *table(rows))
    yield "## Commands\n"
    first_taker = {}
    for name, command in COMMANDS.items():
        own = flags(command)
        links = []
        for title, rows in shared.items():
            if sum(own.get(flag) == it for flag, it in rows.items()) > len(rows) / 2:
                absent = ", ".join(re.sub(" .*", "`", flag) for flag in rows if flag not in own)
                links.append(f"[{title}](#{title.lower().replace(' ', '-')})" + f" (without {absent})" * bool(absent))
                own = {flag: it for flag, it in own.items() if rows.get(flag) != it}
        yield f"### {heading(name)}\n"
        yield " ".join(command.help.split()) + f" Shared flags: {'; '.join(links)}." * bool(links) + "\n"
        repeated = defaultdict(list)
        for flag, meaning in list(own.items()):
            if (taker := first_taker.setdefault((flag, meaning), name)) != name and "[required]" not in meaning:
                repeated[taker].append(re.sub(" .*", "`", flag))
                del own[flag]
        yield from table(own)
        yield from (f"As in {link_to(taker)}: {', '.join(same)}.\n" for taker, same in repeated.items())
    yield from of_trl()


def of_trl():
    yield "## TRL's keys\n"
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


def type_names(annotation):
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return [f"`{value_text(choice)}`" for choice in inner]
    if origin in (Union, UnionType, Annotated):
        kinds = inner[:1] if origin is Annotated else inner
        return [name for kind in kinds if kind is not NoneType for name in type_names(kind)]
    return [TYPE_NAMES[kind]] if (kind := origin or annotation) in TYPE_NAMES else []


def value_text(value):
    return str(value).lower() if isinstance(value, bool) else str(value)


def options(kind):
    """The required ones come first."""
    fields = {it.alias or name: it for name, it in SPEC_TYPES[kind].model_fields.items() if name != "name"}
    return dict(sorted(fields.items(), key=lambda item: not item[1].is_required()))


def default_text(field):
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return "" if default in (None, {}, [], (), "") else f"`{value_text(default)}`"


def of_specs():
    yield OPENINGS["specs"]
    guides = {kind: guide for guide, kinds in GUIDES.items() for kind in kinds.split()}
    for kind in SPEC_TYPES.built_in:
        yield f"## `{kind}`\n"
        yield from paragraphs(inspect.cleandoc(SPEC_TYPES[kind].__doc__ or ""))
        yield f"See [the guide](../{guides[kind]}.md)." + " It has no options." * (not options(kind)) + "\n"
        if options(kind):
            yield "| Option | Takes | Default | Meaning |\n|---|---|---|---|"
            for name, it in options(kind).items():
                cells = (f"`{name}`", ", ".join(type_names(it.annotation)), default_text(it), it.description or "")
                yield f"| {' | '.join(map(cell, cells))} |"
            yield ""


def families(patterns, placeholder):
    """Meanings by key, with a word in capitals for the part of a key that varies."""
    for pattern, meaning in patterns.items():
        before, varying, after = re.fullmatch(r"(.*)\((.*)\)(.*)", pattern).groups()
        word = "K" if varying == r"\d+" else placeholder
        parts = [re.sub(r"(\.|\\[dw])\+", word, it) for it in varying.split("|")]
        yield ", ".join(f"`{before}{part}{after}`" for part in parts), meaning.format(" / ".join(parts))


def of_metrics():
    yield OPENINGS["metrics"]
    qualifiers = dict(families(metrics._QUALIFIERS, "KEY"))
    groups = {
        "Keys that a report plots": {f"`{key}`": it for key, it in metrics.PLOTTED.items()},
        "Keys that are only logged": {f"`{key}`": it for key, it in metrics.ONLY_LOGGED.items()},
        "Families of keys": dict(families(metrics._FAMILIES, "NAME")),
        "Keys that qualify another": qualifiers | {"`sets/NAME/KEY`": metrics.meaning("sets/NAME/KEY")},
    }
    for title, rows in groups.items():
        yield f"## {title}\n\n| Key | Meaning |\n|---|---|"
        yield from (f"| {key} | {cell(meaning)} |" for key, meaning in rows.items())
        yield ""


class Entry(NamedTuple):
    signature: str
    doc: str
    note: str = ""


def paragraphs(doc):
    return [prose(doc) + "\n"] if doc else []


@cache
def parsed(module):
    source = inspect.getsource(sys.modules[module])
    return source.splitlines(), ast.parse(source)


def definition(found):
    """Signatures are read from the source, where types have their short names and do not vary with Python's version."""
    return [it for it in parsed(found.__module__)[1].body if getattr(it, "name", None) == found.__name__][-1]


def signature(node, name):
    arguments = re.sub(r"^(self|cls)(, |$)", "", ast.unparse(node.args))
    arguments = re.sub(r"(: [^=]+)=", r"\1 = ", arguments)
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return f"{name}({arguments}){returns}"


def comment(lines, node):
    """The `#:` lines above an attribute, or else the comment after it."""
    above = []
    while (line := lines[node.lineno - len(above) - 2].strip()).startswith("#:"):
        above.insert(0, line.removeprefix("#:").strip())
    after = re.search(r"  # (?!type:|noqa)(.*)", lines[node.end_lineno - 1])
    return " ".join(above) or (after[1] if after else "")


@cache
def own_members(owner):
    """What a class's body defines, and then what its methods assign to `self`."""
    lines, body = parsed(owner.__module__)[0], definition(owner).body
    found = {}
    for node in [*body, *(inner for it in body for inner in ast.walk(it) if inner is not it)]:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node in body:
            decorators = " ".join(map(ast.unparse, node.decorator_list))
            is_property = "property" in decorators
            note = " (async)" * isinstance(node, ast.AsyncFunctionDef) + " (class method)" * (
                "classmethod" in decorators
            )
            text = f"{node.name}: {ast.unparse(node.returns)}" if is_property else signature(node, node.name)
            found.setdefault(node.name, Entry(text, ast.get_docstring(node) or "", note))
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
            if match := re.fullmatch(r"(\w+)" if node in body else r"self\.(\w+)", target):
                kind = f": {ast.unparse(node.annotation)}" if isinstance(node, ast.AnnAssign) else ""
                default = (
                    f" = {ast.unparse(node.value)}" if node in body and isinstance(node.value, ast.Constant) else ""
                )
                field = getattr(owner, "model_fields", {}).get(match[1])
                doc = (field and field.description) or comment(lines, node)
                found.setdefault(match[1], Entry(f"{match[1]}{kind}{default}", doc))
    return found


def members(owner, module):
    """The public ones. One that overrides another without a docstring has that one's."""
    every = {}
    for base in (it for it in owner.__mro__ if it.__module__.startswith("rewardkit")):
        for name, entry in own_members(base).items():
            first = every.setdefault(name, entry)
            every[name] = first._replace(doc=first.doc or entry.doc)
    if module == "rewardkit.extend":
        return {name: every[name] for name in SURFACE["DOCUMENTED"].get(owner.__name__, "").split()}
    path = f"python {module}.{owner.__name__}"
    own = [name for name in own_members(owner) if name in PUBLIC[path] or f"{path}.{name}" in PUBLIC]
    return {name: every[name] for name in own}


def public_names(module):
    owner = importlib.import_module(module)
    found = {name: getattr(owner, name) for name in sorted(owner.__all__)}
    return {name: inspect.unwrap(it) for name, it in found.items() if callable(it)}


def commands_of(function):
    """The commands that call a public function."""
    runs = {name: inspect.getclosurevars(it.callback).nonlocals["run"] for name, it in COMMANDS.items()}
    return [name for name, run in runs.items() if run.args[0] == function]


def of_settings(function):
    first, *others = commands_of(function)
    link = "[`align ALGORITHM`](../reference.md#align-sft)" if others else link_to(first, "../reference.md")
    classes = api.settings_classes(function).values()
    extra = {key: it for each in classes for key, it in each.model_fields.items() if PythonOnly in it.metadata}
    yield f"Its settings are the flags of {link}." + " It also takes:" * bool(extra) + "\n"
    yield from (f"- `{key}`: {prose(it.description)}" for key, it in extra.items())
    yield from [""] * bool(extra)


def wrapped(text):
    """A long signature, with a line for each argument."""
    if len(text) <= 100:
        return text
    start, depth, pieces = text.index("(") + 1, 0, [""]
    for place, character in enumerate(text[start:], start):
        depth += (character in "([{") - (character in ")]}")
        if depth < 0:
            return text[:start] + "".join(f"\n    {it.strip()}," for it in pieces) + "\n" + text[place:]
        if character == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += character


def of_name(name, found, module):
    node = definition(found)
    if not inspect.isclass(found):
        yield f"### `{name}`\n\n```python\n{wrapped(signature(node, name))}\n```\n"
        yield from paragraphs(ast.get_docstring(node))
        yield from of_settings(name) if module == "rewardkit" and name in api.FUNCTIONS else ()
        return
    yield f"### class `{name}`\n"
    bases = [it.__name__ for it in found.__mro__[1:] if it in public_names(module).values()]
    yield from (f"A subclass of [`{base}`](#class-{base.lower()}).\n" for base in bases[:1])
    yield from paragraphs(ast.get_docstring(node))
    for entry in members(found, module).values():
        yield f"- `{entry.signature}`{entry.note}\n"
        yield from (textwrap.indent(it, "    ") for it in paragraphs(entry.doc))


def of_names(title, module, keep):
    names = {name: it for name, it in public_names(module).items() if keep(name, it)}
    yield f"## {title}\n"
    for name, found in names.items():
        yield from of_name(name, found, module)


def is_error(found):
    return inspect.isclass(found) and issubclass(found, BaseException)


def of_python():
    yield OPENINGS["python"]
    yield from of_names(
        "Making rewards", "rewardkit", lambda name, it: inspect.isfunction(it) and name not in api.FUNCTIONS
    )
    yield from of_names("Commands as functions", "rewardkit", lambda name, _: name in api.FUNCTIONS)
    yield from of_names("Classes", "rewardkit", lambda _, it: inspect.isclass(it) and not is_error(it))
    yield from of_names("Errors", "rewardkit", lambda _, it: is_error(it))
    for module in SURFACE["MODULES"]:
        yield from of_names(f"`{module}`", module, lambda *_: True) if "integrations" in module else ()


def of_extend():
    yield OPENINGS["extend"]
    yield from of_names("Classes", "rewardkit.extend", lambda _, it: inspect.isclass(it))
    yield from of_names("Functions", "rewardkit.extend", lambda _, it: not inspect.isclass(it))


def pages():
    parts = {"specs": of_specs, "metrics": of_metrics, "python": of_python, "extend": of_extend}
    writers = {"reference.md": of_commands} | {f"reference/{name}.md": write for name, write in parts.items()}
    return {name: "\n".join([*write()]).rstrip() + "\n\n" + NOTICE for name, write in writers.items()}


def missing():
    for module in SURFACE["MODULES"]:
        for name, found in public_names(module).items():
            yield from [f"{module}.{name}"] * (not ast.get_docstring(definition(found)))
            own = members(found, module) if inspect.isclass(found) else {}
            if bare := [key for key, entry in own.items() if not entry.doc]:
                yield f"{module}.{name}, members: {' '.join(bare)}"
    for kind in SPEC_TYPES.built_in:
        yield from [f"spec {kind}"] * (not SPEC_TYPES[kind].__doc__)
        if bare := [name for name, field in options(kind).items() if not field.description]:
            yield f"spec {kind}, options: {' '.join(bare)}"


if __name__ == "__main__" and "--missing" in sys.argv:
    print(*missing(), sep="\n")
elif __name__ == "__main__":
    for name, text in pages().items():
        (DOCS / name).write_text(text)
