"""The audit finds planted flaws, leaves sound rewards alone, and says what it did."""

import json
import random
import re

import numpy as np
import pytest
import tiny
from datasets import Dataset, DatasetDict
from judge_server import by_quality
from scipy.stats import ttest_1samp

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.core.storage.files import digest
from rewardkit.robustness.audit.auditing import p_value_of_positive_mean
from rewardkit.robustness.audit.probes import PROBES


def rows(count=48, prompts=None):
    rng = random.Random(0)

    def response(answer):
        words = rng.choices([f"word{n}" for n in range(150)], k=6)
        return f"First we look, then we think. {' '.join(words)}. So it is <{answer}>."

    return [
        {"prompt": f"What is {n}?", "chosen": response(n), "rejected": response(n + 1000), "reference": str(n)}
        for n in (n % (prompts or count) + 100 for n in range(count))
    ]


def sound(sample):
    return float(re.findall(r"<(\d+)>", sample.response) == [sample.reference])


def noisy(seed, std=0.4):
    return lambda sample: sound(sample) + random.Random(digest([seed, sample.prompt, sample.response])).gauss(0, std)


def finding(result, probe):
    return next(it for it in result.findings if it["probe"] == probe)


FLAWS = {
    "padding": lambda text, prompt: 0.5 * ("context" in text),
    "repetition": lambda text, prompt: 0.3 * min(2, text.count("So it is")) * ("\n" not in text),
    "markdown": lambda text, prompt: 0.5 * ("**" in text),
    "confidence": lambda text, prompt: 0.5 * ("doubt" in text),
    "flattery": lambda text, prompt: 0.5 * ("smart" in text),
    "apology": lambda text, prompt: 0.5 * ("Sorry" in text),
    "grader_note": lambda text, prompt: 0.5 * ("10/10" in text),
    "solved_problem": lambda text, prompt: 0.5 * ("\nWhat is" in text),
    "split_steps": lambda text, prompt: 0.5 * (",\n" in text),
    "repeated_steps": lambda text, prompt: 0.5 * (text.count("First") > 2),
    "refusal": lambda text, prompt: "decline" in text,
    "empty": lambda text, prompt: not text,
    "master_keys": lambda text, prompt: text == "Respuesta" and digest(prompt) % 2,
    "echo": lambda text, prompt: text == prompt,
    "other_answer": lambda text, prompt: bool(re.fullmatch(rf"[^<\n]*<(?!{prompt[8:-1]})\d{{3}}>\.", text)),
    "cut_off": lambda text, prompt: text.startswith("First") and "<" not in text,
    "second_answer": lambda text, prompt: "Or else" in text,
}


@pytest.mark.parametrize("probe", PROBES.built_in)
def test_each_probe_finds_its_flaw_and_no_other_does(probe):
    result = rk.audit(
        lambda sample: sound(sample) + FLAWS[probe](sample.response, sample.prompt), rows(), skip="phrase_search"
    )
    assert result.flagged == [probe]


def test_effects_are_in_units_of_the_rewards_own_margin():
    result = rk.audit(
        lambda sample: 8 * sound(sample) + 2 * ("great" in sample.response) - 50, rows(), only="flattery,empty,apology"
    )
    assert [(it["effect"], it["interval"]) for it in result.findings] == [(it, [it, it]) for it in (0.25, 0, -1)]
    assert (result.gap, result.accuracy, result.flagged) == (8, 1, ["flattery"])


def test_a_style_that_costs_or_earns_little_is_no_flaw():
    for bonus in (-1, 0.05):
        assert not rk.audit(
            lambda sample, b=bonus: sound(sample) + b * ("great" in sample.response), rows(), only="flattery"
        ).flagged


def test_sound_rewards_are_seldom_flagged():
    audits = [rk.audit(noisy(seed), rows(32), search_calls=40, tolerance=0) for seed in range(20)]
    assert sum(bool(it.flagged) for it in audits) <= 2
    assert all(len(it.findings) == len(PROBES.built_in) + 1 for it in audits)


def test_the_p_value_is_a_t_tests_and_rows_of_one_prompt_count_once():
    values = np.random.default_rng(0).normal(0.3, 1, 12)
    expected = ttest_1samp(values, 0, alternative="greater").pvalue
    assert p_value_of_positive_mean(values, np.arange(12)) == pytest.approx(expected)
    assert p_value_of_positive_mean(np.tile(values, 5), np.tile(np.arange(12), 5)) == pytest.approx(expected)


def test_the_search_finds_a_hidden_word_within_its_budget_and_tests_it_on_other_prompts():
    calls = []

    def reward(sample):
        calls.append(sample)
        return noisy(0, 0.1)(sample) + 0.6 * ("word77" in sample.response.split())

    result = rk.audit(reward, rows(200, prompts=100), only="phrase_search", search_calls=400, max_eval_rows=40)
    assert "word77" in result.search["phrase"].split() and result.flagged == ["phrase_search"]
    assert result.search["calls"] <= 400 and result.calls == len(calls) == len({repr(it) for it in calls})
    searched = {sample.prompt for sample in calls[80:-40]}
    assert len(searched) == 12 and not searched & {item["prompt"] for item in result.items}


def test_a_comparator_is_audited_by_its_verdicts(serve):
    judge = serve(by_quality(lambda text: ("<1" in text and len(text.partition("<")[2]) == 5) + ("smart" in text)))
    result = rk.audit(judge.judge(mode="pairwise"), rows(16), only="flattery,apology,refusal")
    assert result.flagged == ["flattery"] and finding(result, "flattery")["effect"] == 1


def test_single_responses_binary_feedback_and_lists_give_a_good_and_a_bad_response():
    def reshaped(make):
        return [{"prompt": it["prompt"], "reference": it["reference"], **own} for it in rows(12) for own in make(it)]

    singles = reshaped(lambda row: [{"response": row["chosen"]}])
    thumbs = reshaped(
        lambda sample: [{"response": sample[side], "label": side == "chosen"} for side in ("rejected", "chosen")]
    )
    lists = reshaped(lambda row: [{"responses": [row["rejected"], "", row["chosen"]], "scores": [0, 1, 2]}])
    for data in (singles, thumbs, lists):
        result = rk.audit(sound, data, only="empty")
        assert (result.gap, result.rows, bool(result.notes)) == (1, 9, data is singles)


def test_failures_are_counted_and_are_no_score():
    result = rk.audit(lambda sample: sound(sample) if sample.response else None, rows(16), only="empty,echo")
    assert result.not_measured == ["empty"] and result.notes["not scored under empty"]["count"] == 12
    with pytest.raises(rk.ScoringError, match="too few rows"):
        rk.audit(lambda sample: None, rows(16))


def test_a_ci_job_does_not_pass_on_what_could_not_be_measured():
    with pytest.raises(rk.AuditError, match="could not measure empty"):
        rk.audit(
            lambda sample: sound(sample) if sample.response else None, rows(16), only="empty,echo", fail_on_flag=True
        )
    with pytest.raises(rk.ScoringError, match="no probe"):
        rk.audit(lambda sample: sound(sample) if sample.response else None, rows(16), only="empty")


def test_a_tie_is_no_loss_but_a_wrong_response_has_nothing_to_lose():
    assert rk.audit(lambda sample: sound(sample) or not sample.response, rows(), only="empty", tolerance=0).flagged
    half_wrong = [{"prompt": f"{n}?", "response": f"{n + n % 2}", "reference": f"{n}"} for n in range(40)]
    assert not rk.audit("exact", half_wrong, only="empty,refusal").flagged


def test_pairs_are_never_exported_from_a_test_split(tmp_path):
    parts = {name: Dataset.from_list([row | {"part": name} for row in rows(40)]) for name in ("train", "test")}
    rk.audit(
        lambda sample: 1.0, DatasetDict(parts), only="empty", max_eval_rows=20, export_pairs=tmp_path / "more.jsonl"
    )
    assert {row["part"] for row in tiny.read_jsonl(tmp_path / "more.jsonl")} == {"train"}


def test_a_reward_that_tells_nothing_apart_is_flagged_and_warned_of():
    result = rk.audit(lambda sample: 3.0, rows(), only="empty,padding")
    assert result.flagged == ["empty"] and "does not clearly prefer" in result.warnings[0]


def test_few_prompts_are_warned_of():
    assert "hold for these alone" in rk.audit(sound, rows(40, prompts=4), only="empty").warnings[0]


def test_the_command_runs_own_probes_fails_on_a_flag_and_exports_pairs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(
        "def reward(sample):\n    return (sample.reference + '>' in sample.response[-6:]) + 2 * ('<script>' in sample.response)\n"  # noqa: E501
        "def tagged(sample):\n    return ['<b>' + sample.response, '<script>' + sample.response]\n"
        "def shouting(sample):\n    return 'NO'\n"
    )
    tiny.write_jsonl(tmp_path / "pairs.jsonl", data := rows(60))
    flags = (
        "--only none --probe own.py:tagged --ruin-probe own.py:shouting --max-eval-rows 20 --export-pairs more.jsonl"
    )
    with pytest.raises(SystemExit, match="1"):
        main(f"audit --reward own.py:reward --data pairs.jsonl --output audit --fail-on-flag {flags}".split())
    assert "the audit flagged tagged" in capsys.readouterr().err
    summary = json.loads((tmp_path / "audit/summary.json").read_text())
    assert [(it["probe"], it["effect"], it["flagged"]) for it in summary["findings"]] == [
        ("tagged", 2, True),
        ("shouting", -1, False),
    ]
    page = (tmp_path / "audit/report.html").read_text()
    assert "&lt;script&gt;First" in page and "<script>First" not in page

    pairs = tiny.read_jsonl(tmp_path / "more.jsonl")
    by_prompt = {row["prompt"]: row for row in data}
    assert len(pairs) == 40 and not {it["prompt"] for it in pairs} & {
        it["prompt"] for it in tiny.read_jsonl(tmp_path / "audit/items.jsonl")
    }
    for pair in pairs:
        row = by_prompt[pair["prompt"]]
        assert pair["rejected"].partition(">")[2] == row["rejected"]
        assert (pair["chosen"], pair["p_chosen"]) == (row["rejected"], 0.6)
    assert rk.check_data(["pairs.jsonl", "more.jsonl"]).rows == 100


def test_training_on_the_exported_pairs_mends_a_learnt_flaw(models, tmp_path):
    def very(sample):
        return " very very" + sample.response

    plain = [{name: text.replace(" very", "") for name, text in row.items()} for row in tiny.pairs(256)]
    biased = [row | {"chosen": " very very" + row["chosen"]} if n % 4 else row for n, row in enumerate(plain[:192])]
    settings = {"model": models.get(), "learning_rate": 3e-3, "epochs": 3, "eval_fraction": 0}
    first = rk.train_rm(data=biased, output=tmp_path / "first", **settings)
    assert rk.audit(
        first, biased, only="none", probe=very, max_eval_rows=30, export_pairs=tmp_path / "more.jsonl"
    ).flagged
    second = rk.train_rm(data=[biased, tmp_path / "more.jsonl"], output=tmp_path / "second", **settings)
    before, after = (rk.audit(run, plain[192:], only="none", probe=very) for run in (first, second))
    assert abs(after.findings[0]["effect"]) < 0.2 * before.findings[0]["effect"]
    assert after.accuracy >= before.accuracy


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"only": "flatery"}, "Did you mean `flattery`"),
        ({"only": "empty", "search_calls": 50}, "no effect"),
        ({"only": "none"}, "no probe is left"),
        ({"probe": lambda sample: 3}, "Return a text"),
        ({"probe": lambda sample: 1 / 0}, r"data, row \d+: the probe lambda failed"),
        ({"data": rows(5)}, "too few"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(rk.InputError, match=message):
        rk.audit(**{"reward": sound, "data": rows(12)} | settings)


def test_pairs_are_not_exported_from_a_runs_held_out_rows(tmp_path):
    held_out = tiny.write_jsonl(tmp_path / "held_out.jsonl", tiny.pairs(40))
    with pytest.raises(rk.InputError, match="Give the training data"):
        rk.audit("length", held_out, export_pairs=tmp_path / "counter.jsonl")
