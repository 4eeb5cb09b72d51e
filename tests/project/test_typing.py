"""An editor completes and checks every public function's settings."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import write_stub

import rewardkit as rk
from rewardkit.cli.commands import every_command
from rewardkit.commands import api
from rewardkit.core.settings import PythonOnly

ROOT = Path(__file__).parents[2]
OPENING = """\
import dataclasses, datetime, pathlib, typing
import rewardkit as rk
from rewardkit.alignment.offline.settings import DpoSettings
from rewardkit.reward_models.settings import BradleyTerrySettings
class MyDpo(DpoSettings): ...
class MyKind(BradleyTerrySettings): ...
@dataclasses.dataclass
class TrlConfig: ...
path = pathlib.Path("runs")
run = rk.train_rm(model="m", data=[{"prompt": "Q"}], output=path, lora_rank=8)
"""
RIGHT = [
    'rk.align("dpo", model=run, data=path, output="out", beta=1, learning_rate=1e-5).metrics[0]["loss"]',
    'rk.align("grpo", model="m", data="d", output=path, reward=[len, len], track="wandb", callbacks=[print])',
    'rk.align("sft", config="sft.yaml", template_date=datetime.date.today(), track=["wandb"])',
    'rk.align("dpo", config=TrlConfig(), chat_template_kwargs={"enable_thinking": False})',
    'rk.align(MyDpo, model="m", data="d", output="out", mine=3)',
    'rk.align(typing.cast(typing.Any, "mine.py:Mine"), model="m", data="d", output="out", mine=3)',
    'rk.train_rm(kind="mixture", config={"model": "m"}, heads=3, attributes="a,b", feature_cache=path)',
    'rk.train_rm(kind=MyKind, model="m", data="d", output="out", mine=3)',
    'rk.evaluate(rk.load(run) - 0.1 * rk.load("length", max=5), benchmark="llmbar", subsets=("a", "b")).score',
    "rk.compare([run, path], path, overwrite=True).items",
]
WRONG = [
    'rk.align("dpoo", model="m", data="d", output="out")',
    'rk.align("dpo", model="m", data="d", output="out", learning_rat=1e-5)',
    'rk.align("dpo", model="m", data="d", output="out", learning_rate="x")',
    'rk.align("dpo", model="m", data="d", output="out", gae_lambda=0.9)',
    'rk.align("dpo", model="m", data="d", output="out", schedule="cosin")',
    'rk.train_rm(model="m", data="d", output="out", heads=3)',
    'rk.train_rm(kind="mixtur", model="m", data="d", output="out")',
    'rk.evaluate("length", "d", overwrit=True)',
    'rk.split_data("d", output=3)',
    'rk.label_data("d", "out")',
]
#: It leaves out what is slow to read, such as torch, and what the calls' types do not need.
CONFIG = """\
[mypy]
no_site_packages = True
ignore_missing_imports = True
check_untyped_defs = True
follow_imports = skip
[mypy-rewardkit,rewardkit.commands.api,rewardkit.commands.results,rewardkit.core.*,rewardkit.*.settings]
follow_imports = silent
"""


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """What mypy says of the calls above, and of the Python in each page of the docs: (file, line's text, message)."""
    folder = tmp_path_factory.mktemp("typing")
    programs = {"calls.py": OPENING + "\n".join(RIGHT + WRONG)}
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        details = ROOT / "docs/details" / page.name
        text = page.read_text() + (details.read_text() if details.exists() else "")
        blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
        programs[f"page_{page.stem.replace('-', '_')}.py"] = "\n".join(["import rewardkit as rk", *blocks])
    for name, text in (programs | {"mypy.ini": CONFIG}).items():
        (folder / name).write_text(text)
    command = [sys.executable, "-m", "mypy", "--cache-dir=/dev/null", *programs]
    said = subprocess.run(command, cwd=folder, env={"MYPYPATH": str(ROOT)}, capture_output=True, text=True)
    assert said.returncode == 1 and "api.pyi" not in said.stdout, said.stdout + said.stderr
    found = re.findall(r"^(\w+\.py):(\d+): error: (.*)", said.stdout, re.MULTILINE)
    return [(file, programs[file].splitlines()[int(line) - 1], message) for file, line, message in found]


@pytest.mark.slow
def test_mypy_rejects_each_wrong_call_and_no_right_one(errors):
    assert {line for file, line, _ in errors if file == "calls.py"} == set(WRONG)


@pytest.mark.slow
def test_mypy_accepts_the_calls_in_the_docs(errors):
    of_calls = re.compile(rf'"({"|".join(api.FUNCTIONS)})"|^Module has no attribute')
    # mypy gives an unannotated dict one type for all its values, so no typed function takes it with `**`.
    spelt_out = [error for error in errors if error[0] != "calls.py" and "**" not in error[1]]
    assert not [error for error in spelt_out if of_calls.search(error[2])]


@pytest.mark.parametrize("name", api.FUNCTIONS)
def test_each_public_name_is_its_function(name):
    assert getattr(rk, name).__wrapped__ is api.unguarded(name)


def test_the_stub_is_fresh():
    assert write_stub.STUB.read_text() == write_stub.Stub().text(), "run `python tests/write_stub.py`"


def test_the_functions_have_the_settings_of_the_commands():
    """`api.FUNCTIONS` and the command line each name a function's settings."""
    keywords = [
        {
            key
            for settings in api.settings_classes(name).values()
            for key, field in settings.model_fields.items()
            if PythonOnly not in field.metadata
        }
        for name in api.FUNCTIONS
    ]
    commands = {words: command for words, command in every_command() if not words.startswith("align ")}
    assert len(commands) == len(api.FUNCTIONS) - 1 and set(api.FUNCTIONS) <= set(rk.__all__)
    for words, command in commands.items():
        flags = {parameter.name for parameter in command.params if not getattr(parameter, "hidden", False)} - {"config"}
        assert flags in keywords, words


@pytest.mark.slow
@pytest.mark.parametrize(
    ("typed", "offered"), [('rk.align("dpo", learning_r', "learning_rate="), ("rk.evaluate(subs", "subsets=")]
)
def test_jedi_completes_a_setting(typed, offered):
    import jedi

    project = jedi.Project(ROOT)
    in_an_editor = jedi.Script(f"import rewardkit as rk\n{typed}", project=project).complete()
    assert offered in [completion.name for completion in in_an_editor]
    in_a_notebook = jedi.Interpreter(typed, [{"rk": rk}], project=project).complete()
    assert offered in [completion.name for completion in in_a_notebook]


def test_help_lists_each_setting_under_the_algorithms_that_take_it():
    sections = {section.partition(":")[0]: section for section in rk.align.__doc__.split("\n\n")}
    assert "gae_lambda=0.95: GAE's lambda" in sections["Settings of ppo"]
    assert "overwrite=False" in rk.evaluate.__doc__.partition("Settings:")[2]


def test_the_wheel_holds_the_stubs():
    from hatchling.builders.wheel import WheelBuilder

    files = {file.distribution_path for file in WheelBuilder(str(ROOT)).recurse_included_files()}
    assert files >= {f"rewardkit/{name}" for name in ("py.typed", "__init__.pyi", "extend.pyi", "commands/api.pyi")}
