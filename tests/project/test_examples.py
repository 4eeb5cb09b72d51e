"""Every recipe and documented example runs, with tiny models in place of the real ones."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import tiny
from judge_server import any_judge, completion

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.commands import demo

ROOT = Path(__file__).parents[2]
FOLDERS = ("reward_models", "judges", "preference", "alignment")
RECIPES = sorted(str(file.relative_to(ROOT)) for folder in FOLDERS for file in (ROOT / folder).glob("*.yaml"))
PAGES = ["README.md", *(f"docs/{it.name}" for it in sorted((ROOT / "docs").glob("*.md")))]
# They have no example, or their commands need public data, are about installing, or never end.
NOT_RUN = ("results", "performance", "architecture", "development", "serving", "faults", "reference")
PAGES = [page for page in PAGES if Path(page).stem not in ("index", *NOT_RUN)]
#: Pages that go on from the README's runs.
AFTER_THE_README = ("rewards", "choosing-a-reward", "evaluation", "hacking", "elsewhere")
#: Flags that keep a tutorial's test short, by the start of the command. A later flag overrides an earlier one.
TUTORIAL_FLAGS = {
    "align grpo": "--max-new-tokens=4",
    "rewardkit generate --model HuggingFaceTB/SmolLM2-135M-Instruct --chat-template-file tools": "--max-new-tokens=4",
}


@pytest.fixture
def empty_folder(models, tmp_path, monkeypatch):
    """A folder in which the hub ids of the examples are paths to tiny models, and which holds nothing else."""
    monkeypatch.chdir(tmp_path)
    stand_ins = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": models.get(max_position_embeddings=1024),
        "HuggingFaceTB/SmolLM2-360M-Instruct": models.get(max_position_embeddings=1024),
        "Qwen/Qwen2.5-7B-Instruct": models.get(),
        "Qwen/Qwen3-30B-A3B": models.get("qwen3_moe"),
        "meta-llama/Llama-3.3-70B-Instruct": models.get(),
        demo.POLICY: models.get("gpt2", template=None),
        demo.BACKBONE: models.get("bert", "MaskedLM"),
        demo.RATER: models.classifier("bert", num_labels=2, id2label={0: "NEGATIVE", 1: "POSITIVE"}),
    }
    for name, path in stand_ins.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).symlink_to(path)


@pytest.fixture
def workspace(empty_folder, models, monkeypatch, serve):
    """Adds the recipes and the files that the guides assume. Gives what redirects their server."""
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, folder)
    redirected = partial(
        re.compile(r"http://127\.0\.0\.1:8000|(?<=base_url: )https://[\w.]+").sub, serve(any_judge).url
    )
    monkeypatch.setenv("MISTRAL_API_KEY", "for the stand-in")
    for recipe in Path("judges").glob("*.yaml"):
        recipe.write_text(redirected(recipe.read_text()))
    Path("runs").mkdir()
    Path("runs/reward-7b").symlink_to(models.classifier())
    tiny.write_jsonl(Path("pairs.jsonl"), tiny.pairs(200))
    Path("votes.csv").write_text("ask,left,right,vote\nQ,yes,no,1\nR,no,yes,2\nS,no,yes,0\n")
    return redirected


def run(line):
    words = shlex.split(line, comments=True)
    short = ["--max-steps=2", "--batch-size=2"] if words[0] in ("train-rm", "align") or "train" in words else []
    with pytest.raises(SystemExit) as exit:
        main([*words[words[0] == "rewardkit" :], *short])
    assert exit.value.code == 0, line


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_recipes(workspace, stand_in_vllm, recipe):
    """In one process, with no launcher."""
    if recipe.startswith("reward_models"):
        Path("runs/reward-7b").unlink()  # one of them makes it
    command = Path(recipe).read_text().splitlines()[0].removeprefix("# ").removesuffix(" --strategy fsdp")
    run(re.sub(r"^.*(-m rewardkit|\.sbatch) ", "", command) + " --max-new-tokens=4" * ("ppo" in command))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES)
def test_documented_examples(workspace, page, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    details = ROOT / "docs/details" / Path(page).name
    text = (ROOT / page).read_text() + (details.read_text() if details.exists() else "")
    blocks = re.findall(r"```(\w+)\n(.*?)```", workspace(text), re.DOTALL)
    names = {}
    if Path(page).stem in AFTER_THE_README:
        small = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": "pairs.jsonl", "max_steps": 1}
        rk.train_rm(output="runs/reward", **small)
        rk.align("grpo", output="runs/policy", reward="length", max_new_tokens=4, **small)
    assert blocks
    for language, block in blocks:
        if block.startswith("# mine.py\n"):
            with Path("mine.py").open("a") as file:
                file.write(block)
        elif language == "yaml" and (name := re.match(r"# (\w+\.yaml)\n", block)):
            Path(name[1]).write_text(block)
        elif language == "python":
            exec(block, names)
        elif language == "yaml":
            Path("spec.yaml").write_text(block)
            [score] = rk.load("spec.yaml").score([rk.Sample("Q", "A response.", meta={"tests": "assert f()"})])
            assert score.value is not None
        for line in block.replace("\\\n", " ").splitlines() if language == "sh" else ():
            if line.startswith(("rewardkit ", "train-rm ", "align ")):
                run(line)


def tone_verdict(request):
    """Stands in for a tutorial's local judge, as a tiny random model gives no readable verdict."""
    logprobs = {"positive": -1.0, "negative": -1.0 - len(request["messages"][-1]["content"]) % 5}
    return completion("positive", tokens=[("positive", logprobs)])


def run_tutorial_line(line):
    if line.startswith(("rewardkit ", "train-rm ", "align ")):
        flags = [flags for start, flags in TUTORIAL_FLAGS.items() if line.startswith(start)]
        run(shlex.join(shlex.split(line, comments=True) + shlex.split(" ".join(flags))))
    elif script := re.fullmatch(r"python (\w+\.py)", line):
        runpy.run_path(script[1], run_name="__main__")  # in this process, which has already imported torch
    else:
        subprocess.run(line, shell=True, check=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/tutorials/*.md")), ids=lambda page: page.stem)
def test_tutorials(empty_folder, page, monkeypatch, serve):
    """Every block but those of `text` is run or saved, in order, as by a reader who starts with no files."""
    monkeypatch.syspath_prepend(Path.cwd())
    blocks = re.findall(r"^ *```(\w*)\n(.*?)```", page.read_text(), re.DOTALL | re.MULTILINE)
    judge = serve(lambda _: tone_verdict(judge.body))
    names = {}
    assert blocks
    for language, block in blocks:
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", block):
            is_local_judge = "type: judge" in block and "base_url" not in block
            Path(name[1]).write_text(block + (f"base_url: {judge.url}/v1\n" if is_local_judge else ""))
        elif language == "python":
            exec(block, names)
        elif language == "sh":
            for line in block.replace("\\\n", " ").splitlines():
                run_tutorial_line(line.strip())
        else:
            assert language == "text", f"this block is neither run nor saved:\n{block}"


@pytest.mark.parametrize(
    "page",
    [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        file = page.parent / (target or page.name)
        assert file.exists()
        headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings], target


@pytest.mark.slow
def test_the_demo_runs_and_so_do_the_commands_that_it_prints(workspace, monkeypatch, curves):
    monkeypatch.setattr(demo, "CLEAR_GAP", 1e-3)
    monkeypatch.setattr(demo, "STEPS", 2)
    monkeypatch.setattr(demo, "SUBJECTS", demo.SUBJECTS[:3])
    monkeypatch.setattr(demo, "AUDITED_ROWS", 4)
    result = rk.demo()
    assert result.pairs["test"] == result.evaluation["rows"] > 0
    assert len(list(Path("runs/demo").glob("*/report.html"))) == 4
    advice = repr(result).partition("With your own data")[2].replace("\\\n", "")
    commands = [line.strip() for line in advice.splitlines() if line.startswith("  ")]
    assert len(commands) == 5
    for line in commands:
        run(line)
    with pytest.raises(rk.InputError, match="--overwrite"):
        rk.demo()
