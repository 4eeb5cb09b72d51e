"""The README's first commands work on a small file."""

import re
from pathlib import Path

import pytest
import tiny
from test_examples import ROOT, empty_folder, run, workspace  # noqa: F401

import rewardkit as rk


@pytest.mark.slow
@pytest.mark.usefixtures("workspace")
def test_the_readme_works_on_50_rows():
    tiny.write_jsonl(Path("pairs.jsonl"), tiny.pairs(50))
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    commands = next(block for _, block in blocks if "data check" in block).splitlines()
    for line in commands:
        run(line + " --max-new-tokens=4" * line.startswith("align"))
    exec(next(block for language, block in blocks if language == "python"), {})
    assert len(commands) == 5 and len(tiny.read_jsonl(Path("runs/reward/held_out.jsonl"))) == 10
    assert len(list(Path("runs").glob("*/report.html"))) == 4


def test_without_the_flag_the_first_step_and_the_failing_one_say_what_to_do(models, tmp_path):
    assert "--eval-fraction" in repr(rk.check_data(tiny.pairs(50)))
    assert "--eval-fraction" not in repr(rk.check_data(tiny.pairs(200)))
    run = rk.train_rm(model=models.get(), data=tiny.pairs(50), output=tmp_path, max_steps=1)
    with pytest.raises(rk.InputError, match=r"held out none.*--eval-fraction"):
        rk.evaluate("length", run.output / "held_out.jsonl")
