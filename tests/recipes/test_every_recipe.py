"""What holds for every recipe: it is short and public, it resumes exactly, and two processes give the result of one."""

import ast
import re
from pathlib import Path

import checking
import jobs
import launchers
import pytest
import tiny
from interruptions import after, die

import rewardkit as rk
import rewardkit.extend

ROOT = Path(__file__).parents[2]
FILES = sorted(file for folder in ("alignment", "reward_models", "judges") for file in (ROOT / folder).glob("*.py"))
STRATEGIES = ("ddp", "fsdp", "zero3")


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_it_is_short_and_imports_only_what_is_public(file):
    source = file.read_text()
    assert len(source.splitlines()) <= 150
    public = {"rewardkit": rk.__all__, "rewardkit.extend": rewardkit.extend.__all__}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            assert all(alias.name in public for alias in node.names if alias.name.startswith("rewardkit"))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("rewardkit"):
            assert {alias.name for alias in node.names} <= set(public.get(node.module, ()))
        if isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr):
            assert re.search(rf"def {node.attr}\b|self\.{node.attr}\b.*=", source), f"{node.attr} is private"
    assert not re.search(r"[\"']rewardkit\.\w+\.", source), "a private module is named in a string"


def order(models, job):
    roles = {"<classifier>": models.classifier, "<language model>": models.get}
    roles["<encoder>"] = lambda: models.get("bert", "MaskedLM")
    roles["<other language model>"] = lambda: models.get(initializer_range=0.05)
    roles["<language model that stops>"] = lambda: models.get(eos_token_id=[1, *range(100, 200)])
    roles["<step checker>"] = lambda: checking.step_checker(models.folder)
    roles["<terse model>"] = lambda: checking.terse_model(models)
    named = {key: roles[value]() for key, value in jobs.RECIPES[job][1].items() if str(value) in roles}
    return {"job": job, "model": models.get(), "save_every": 2, **named}


@pytest.fixture(scope="module")
def unbroken(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return lambda job: (
        folder / job if (folder / job).exists() else jobs.run(**order(models, job), output=folder / job).output
    )


def assert_same_runs(first, second, tolerance):
    launchers.assert_same_logs(first, second, tolerance)
    saved = [sorted(file.parent.relative_to(run) for file in run.rglob("model.safetensors")) for run in (first, second)]
    assert saved[0] == saved[1]
    for model in saved[0]:
        assert tiny.largest_difference(first / model, second / model) <= tolerance, model


@pytest.mark.slow
@pytest.mark.parametrize("job", jobs.RECIPES)
def test_a_kill_resumes_every_learner_exactly(models, unbroken, tmp_path, job):
    """The third step is logged and evaluated, and then lost."""
    with pytest.raises(SystemExit):
        jobs.run(**order(models, job), output=tmp_path, callbacks=after(3, die))
    jobs.run(**order(models, job), output=tmp_path)
    assert_same_runs(unbroken(job), tmp_path, 0)


@pytest.fixture(scope="module", params=STRATEGIES)
def two(request, models, tmp_path_factory):
    """One launch for all the jobs that were selected. Each is stopped half way, and resumed."""
    folder = tmp_path_factory.mktemp(request.param)
    selected = (item.callspec.params for item in request.session.items if item.module is request.module)
    names = [params["job"] for params in selected if params.get("two") == request.param]
    runs = [order(models, job) | {"output": folder / job, "strategy": request.param} for job in names]
    orders = [stage for run in runs for stage in (run | {"stop_after": 3}, run)]
    launchers.carry_out(launchers.torchrun(), folder, orders)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("job", jobs.RECIPES)
def test_two_processes_equal_one(two, unbroken, job):
    assert_same_runs(unbroken(job), two / job, 1e-4)
