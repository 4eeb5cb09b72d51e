"""Every metric that a built-in method logs has a meaning, and a report draws each curve once."""

import ast
import re
from pathlib import Path

import pytest
import tiny

import rewardkit as rk
from rewardkit.alignment.algorithms import ALGORITHMS
from rewardkit.alignment.online.settings.shared import OnlineSettings
from rewardkit.reports import metrics, plots
from rewardkit.reward_models.kinds import KINDS

PACKAGE = Path(rk.__file__).parent


@pytest.fixture
def figures(monkeypatch, curves):
    """Each figure that is drawn, as (title, axes) pairs. None is rendered."""
    drawn = []

    def keep(figure):
        drawn.append([(axes.get_title().strip(), axes) for axes in figure.axes])
        return "<svg/>"

    monkeypatch.setattr(plots, "as_svg", keep)
    return drawn


def unexplained(keys):
    return {key for key in keys if metrics.meaning(key) == metrics.UNKNOWN}


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ALGORITHMS.built_in)
def test_every_key_that_an_algorithm_logs_has_a_meaning(models, tmp_path, algorithm):
    rows = [row | {"chosen_score": 1, "rejected_score": 0} for row in tiny.pairs(6)]
    settings = {"data": rows[:4], "eval_data": rows[4:], "max_steps": 1, "report_samples": 0}
    if issubclass(ALGORITHMS[algorithm], OnlineSettings):
        settings |= {"reward": tiny.vowels, "monitor": "length", "max_new_tokens": 2, "group_size": 2}
    if algorithm == "distill":
        settings["teacher"] = models.get(seed=1)
    if algorithm == "cgpo":
        settings["constraint"] = lambda sample: True
    run = rk.align(algorithm, model=models.get(), output=tmp_path, **settings)
    assert not unexplained(key for line in run.metrics + run.evaluations for key in line)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS.classes)
def test_every_key_that_a_reward_model_logs_has_a_meaning(models, tmp_path, kind):
    def ratings(count):
        return [{"prompt": f"Q{n}", "response": "a " * (n + 1), "rating": n} for n in range(count)]

    makers = {
        "critique": tiny.critiqued_pairs,
        "process": tiny.labelled_steps,
        "value": tiny.labelled_steps,
        "regression": ratings,
    }
    rows = makers.get(kind, tiny.pairs)(8)
    short = {"max_critique_tokens": 16} if kind == "critique" else {}
    run = rk.train_rm(
        kind=kind, model=models.get(), data=rows, eval_fraction=0.5, output=tmp_path, max_steps=1, **short
    )
    assert run.evaluations and not unexplained(key for line in run.metrics + run.evaluations for key in line)


def keys_written_in(tree):
    """The literal keys of the dicts that become metrics."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            returns_metrics = node.returns and re.search(r"\bMetrics\b", ast.unparse(node.returns))
            if not (returns_metrics or node.name in ("compute_loss", "prepare_step", "metrics", "statistics")):
                continue
            for part in ast.walk(node):
                is_assigned = isinstance(part, ast.Subscript) and isinstance(part.ctx, ast.Store)
                keys = part.keys if isinstance(part, ast.Dict) else [part.slice] if is_assigned else []
                yield from (key.value for key in keys if isinstance(key, ast.Constant) and isinstance(key.value, str))


def test_so_do_the_keys_that_only_some_settings_give():
    """From the source, as some need a GPU or a server."""
    folders = ("alignment", "rollouts", "reward_models", "engine/training")
    files = [file for folder in folders for file in (PACKAGE / folder).rglob("*.py")]
    keys = {key for file in files for key in keys_written_in(ast.parse(file.read_text()))}
    assert keys >= {"engine_gap", "critique_loss", "first_error_f1", "left_out", "turns"}
    assert unexplained(keys) <= {"split", "seen", "doubted_by_both"}  # these go to checkpoints, not to the logs


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("reward/length", "part `length`"),
        ("reward/my_rows", "part `my_rows`"),
        ("pass@4", "one of 4 responses"),
        ("auc_interval", "interval of auc"),
        ("sets/math/pass@2", "`math` alone"),
        ("mine", "plug-in"),
    ],
)
def test_a_family_of_keys_has_one_meaning(key, said):
    assert said in metrics.meaning(key)


def test_each_evaluation_set_is_a_line_in_the_pooled_panel(figures):
    evaluations = [{"step": step, "loss": 2.0, "sets/math/loss": 1.0 * step, "sets/chat/loss": 3.0} for step in (0, 4)]
    plots.training_curves([{"step": 1, "loss": 5.0, "mine": 1.0, "seconds": 2.0}], evaluations)
    panels = dict(figures[0])
    assert list(panels) == ["loss", "mine"]
    lines = {line.get_label().split(",")[0].strip(): list(line.get_ydata()) for line in panels["loss"].lines}
    assert lines == {"training": [5], "held-out": [2, 2], "math": [0, 4], "chat": [3, 3]}


def test_a_long_curve_is_a_moving_average_that_keeps_its_place(figures):
    plots.training_curves([{"step": step, "loss": 2.0 * step} for step in range(1, 61)], [])
    raw, smooth = dict(figures[0])["loss"].lines
    assert len(raw.get_xdata()) == 60
    assert list(smooth.get_xdata()[[0, -1]]) == [2.5, 58.5] and list(smooth.get_ydata()[[0, -1]]) == [5, 117]


@pytest.mark.slow
def test_an_online_report_draws_each_curve_once_and_explains_it(models, tmp_path, figures):
    prompts = [{"prompt": row["prompt"]} for row in tiny.pairs(20)]
    run = rk.align(
        "grpo", model=models.get(), data=prompts[:16], eval_data=prompts[16:], output=tmp_path, reward=tiny.vowels,
        monitor="length", max_steps=2, batch_size=16, group_size=8, max_new_tokens=3, report_samples=0,
    )  # fmt: skip
    [titles] = ([title for title, _ in panels] for panels in figures)
    assert len(titles) == len(set(titles))
    assert {"reward", "monitor", "length", "entropy", "diversity", "reward against KL"} <= set(titles)
    explained = (run.output / "report.html").read_text().partition('id="meanings"')[2].partition("</section>")[0]
    keys = set(re.findall(r">([^<>]+)</th>", explained))
    assert keys >= {title for title in titles if "against" not in title} | run.metrics[0].keys() - {"step"}
