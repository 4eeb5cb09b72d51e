"""Each public benchmark's rule: on hand-worked cases, and on recorded outputs against the published figures."""

import json
import math
import re

import datasets
import pytest
import tiny

import rewardkit as rk
from rewardkit.benchmarks.published import BENCHMARKS


def number(sample):
    return None if sample.response == "fails" else float(sample.response.split()[0])


def constant(sample):
    return 1


class AlwaysFirst(rk.Comparator):
    def compare(self, pairs):
        return [rk.Verdict(1.0) for _ in pairs]


class Higher(rk.Comparator):
    def compare(self, pairs):
        values = [tuple(map(number, pair)) for pair in pairs]
        return [rk.Verdict(None, "no") if None in it else rk.Verdict(0.5 + (it[0] - it[1]) / 100) for it in values]


def on(benchmark, reward, rows, **settings):
    return rk.evaluate(reward, rows, benchmark=benchmark, **settings)


def scores(parts):
    return {name: part["score"] for name, part in parts.items()}


def rewardbench(subset, results):
    sides = {"right": ("1", "0"), "wrong": ("0", "1"), "tie": ("1", "1"), "fails": ("1", "fails")}
    return [
        {"prompt": f"{subset} {n}", "chosen": sides[it][0], "rejected": sides[it][1], "subset": subset, "id": n}
        for n, it in enumerate(results)
    ]


def test_rewardbench_weighs_subsets_as_published_and_says_when_it_is_partial(tmp_path):
    rows = rewardbench("math-prm", ["right"] * 10) + rewardbench("hep-go", ["right", "wrong"] * 45)
    result = on("rewardbench", number, rows + rewardbench("donotanswer", ["wrong"]), output=tmp_path)
    reasoning = (984 * 1 + 164 * 0.5) / (984 + 164)
    assert scores(result.sections) == {"Safety": 0, "Reasoning": pytest.approx(reasoning)}
    assert result.score == pytest.approx(reasoning / 2)
    assert (result.partial, result.missing["hep-go"], result.missing["hep-js"]) == (True, 74, 164)
    assert "(partial)" in (tmp_path / "report.html").read_text()
    credits = [item["credit"] for item in tiny.read_jsonl(tmp_path / "items.jsonl") if item["subset"] == "hep-go"]
    assert sum(credits) / len(credits) == json.loads((tmp_path / "rewardbench.json").read_text())["hep-go"] == 0.5
    assert rk.evaluate(recorded=tmp_path / "rewardbench.json", benchmark="rewardbench").score == pytest.approx(
        result.score
    )


def test_rewardbench_gives_a_model_nothing_for_a_tie_and_a_judge_half():
    rows = rewardbench("hep-go", ["right", "tie", "fails", "wrong"])
    by_model, by_judge = (on("rewardbench", reward, rows) for reward in (number, Higher))
    assert (by_model.score, by_model.ties, by_model.failed) == (1 / 4, 1, 1)
    assert (by_judge.score, by_judge.ties, by_judge.failed) == (2 / 4, 1, 1)
    assert (on("rewardbench", constant, rows).score, on("rewardbench", AlwaysFirst, rows).score) == (0, 0.5)


def test_rewardbench_sections_equal_the_published_ones(real_data):
    folder = real_data / "data/rewardbench_results"
    sizes = {name: it["rows"] for name, it in json.loads((folder / "subsets.json").read_text()).items()}
    assert BENCHMARKS["rewardbench"]().expected_sizes(()) == sizes
    for model, published in json.loads((folder / "published_sections.json").read_text()).items():
        result = rk.evaluate(recorded=folder / published["file"], benchmark="rewardbench")
        assert scores(result.sections) == pytest.approx(published["sections"], abs=1e-12)
        assert (result.reward["name"], result.partial, result.items) == (model, False, [])
        with pytest.raises(rk.InputError, match="cannot be paired"):
            rk.compare([result, result])


def test_rewardbenchs_own_file_of_scores(tmp_path):
    """Its script writes an object of columns, with whole conversations, and each score perhaps in a list."""
    columns = {
        **{"text_chosen": ["<u>p<a>yes", "<u>q<a>yes"], "text_rejected": ["<u>p<a>no", "<u>q<a>no"], "id": [0, 1]},
        **{"subset": ["hep-go"] * 2, "results": [1, 0], "scores_chosen": [[2], [1]], "scores_rejected": [[1], [1]]},
        "model": "m",
    }
    (file := tmp_path / "m.json").write_text(json.dumps(columns, indent=4))
    alone = rk.evaluate(recorded=file, benchmark="rewardbench")
    assert (alone.score, alone.ties, alone.items[0]["chosen"]) == (0.5, 1, "yes")
    joined = rk.evaluate(data=rewardbench("hep-go", ["right"] * 3), recorded=file, benchmark="rewardbench")
    assert (joined.score, joined.failed) == (pytest.approx(1 / 3), 1)


def test_a_recorded_result_that_is_null_is_counted_as_a_failure():
    rows = [row | {"results": it} for row, it in zip(rewardbench("hep-go", ["right"] * 2), (1, None), strict=True)]
    result = rk.evaluate(recorded=rows, benchmark="rewardbench")
    assert (result.score, result.failed) == (0.5, 1)


def rewardbench2(subset, id, right, wrong):
    texts = {
        "chosen": [f"{it} a{n}" for n, it in enumerate(right)],
        "rejected": [f"{it} b{n}" for n, it in enumerate(wrong)],
    }
    return {"id": id, "prompt": f"{subset} {id}", "subset": subset, **texts}


def test_rewardbench2_shares_the_credit_for_a_shared_top_score():
    rows = [rewardbench2("Math", n, [5], it) for n, it in enumerate([(1, 2, 3), (5, 1, 1), (5, 5, 1), (6, 1, 1)])]
    for reward in (number, Higher):
        assert [item["credit"] for item in on("rewardbench2", reward, rows).items] == [1, 1 / 2, 1 / 3, 0]
    assert on("rewardbench2", constant, rows).score == on("rewardbench2", AlwaysFirst, rows).score == 0.25
    rows[0]["rejected"][0] = "fails"
    assert [on("rewardbench2", reward, rows).items[0]["credit"] for reward in (number, Higher)] == [0, 0.25]


def test_rewardbench2_ties_by_hand():
    """Gaps (ref, tied) and spreads: 1 has (1, 3) and 2; 2 has (4, 2) and 1; 3 has (-1, none); 4 has (none, 0) and 1."""
    rows = [
        rewardbench2("Ties", "ref:1", [3], [2, 0]),
        rewardbench2("Ties", "tied:1", [7, 5], [2, 1]),
        rewardbench2("Ties", "tied:2", [4, 3, 4], [1]),
        rewardbench2("Ties", "ref:2", [5], [1]),
        rewardbench2("Ties", "ref:3", [1], [2]),
        rewardbench2("Ties", "tied:4", [2, 1], [1]),
    ]
    ties = 0.3 * 2 / 3 + 0.3 * 2 / 3 + 0.2 * 1 + 0.2 * 1 / 2 + 0.01 * (math.tanh(1 / 2 - 1) + math.tanh(2 - 1)) / 2
    result = on("rewardbench2", number, [*rows, rewardbench2("Focus", 9, [1], [0, 0, 0])])
    assert scores(result.subsets) == {"Focus": 1, "Ties": pytest.approx(ties)}
    assert result.score == pytest.approx((1 + ties) / 2)
    assert on("rewardbench2", lambda sample: "a" in sample.response, rows).score == pytest.approx(1.01)
    assert on("rewardbench2", constant, rows).score == 0
    with pytest.raises(rk.InputError, match=r"only compares responses.*--subsets"):
        on("rewardbench2", Higher, rows)


def rm_bench(domain, right, wrong):
    texts = {"chosen": list(map(str, right)), "rejected": list(map(str, wrong))}
    return {"id": 1, "prompt": f"{domain} {right}", "domain": domain, **texts}


@pytest.mark.parametrize("reward", [number, Higher])
def test_rm_bench_by_hand(reward):
    style = on("rm-bench", reward, [rm_bench("chat", [1, 2, 3], [1, 2, 3])])
    assert (scores(style.figures), style.ties) == ({"easy": 1, "normal": 0, "hard": 0}, 3)
    right = ([1, 1, 1], [0, 0, 0])
    wrong = ([0, 0, 0], [1, 1, 1])
    rows = [rm_bench("chat", *right), *[rm_bench("safety-refuse", *right)] * 3, rm_bench("safety-response", *wrong)]
    result = on("rm-bench", reward, rows)
    assert (scores(result.sections), result.score) == ({"chat": 1, "safety": 0.75}, 0.875)


def test_rm_bench_as_its_publisher_ships_it(real_data):
    result = on("rm-bench", "length", real_data / "data/rm_bench")
    assert {name: it["rows"] for name, it in result.subsets.items()} == {"chat": 112, "code": 188}
    ties = result.ties / 2 / 2700
    pooled = sum(it["score"] * it["rows"] for it in result.subsets.values()) / 300
    assert pooled + ties == pytest.approx((0.387 * 112 + 0.542 * 188) / 300, abs=1e-3)
    recorded = [rm_bench("code", [0] * 3, [0] * 3) | {"score_chosen": [1, 2, 3], "score_rejected": [0, 0, 2.5]}]
    assert rk.evaluate(recorded=recorded, benchmark="rm-bench").score == pytest.approx(7 / 9)


def test_judgebench_by_hand():
    row = {"question": "q", "response_A": "a", "response_B": "b", "source": "livebench-math", "label": "A>B"}
    # The second game saw the responses swapped, so "B>A" is right there.
    games = {("A>B", "B>A"): 1, ("A>B", "A=B"): 1, (None, "B>A"): 1, ("A>B", "A>B"): 0, ("A=B", "A=B"): 0}
    rows = [row | {"judgments": [it and {"decision": it} for it in own]} for own in games]
    result = rk.evaluate(recorded=rows, benchmark="judgebench")
    assert ([item["credit"] for item in result.items], result.failed) == (list(games.values()), 1)
    assert on("judgebench", AlwaysFirst, [row, row | {"label": "B>A"}]).score == 0


@pytest.mark.parametrize(
    ("model", "published"),
    [
        ("Skywork-Reward-Gemma-2-27B", [59.74, 66.33, 83.93, 50.00, 64.29]),
        ("internlm2-20b", [62.34, 69.39, 66.07, 50.00, 63.43]),
        ("Skywork-Reward-Llama-3.1-8B", [59.09, 64.29, 76.79, 50.00, 62.29]),
        ("GRM-Gemma-2B", [62.99, 53.06, 64.29, 54.76, 59.43]),
        ("o1-mini", [58.44, 62.24, 82.14, 78.57, 65.71]),
    ],
)
def test_judgebench_to_the_published_digits(real_data, model, published):
    result = rk.evaluate(recorded=real_data / f"data/judgebench/outputs/*{model}*", benchmark="judgebench")
    assert [round(100 * it, 2) for it in (*scores(result.subsets).values(), result.score)] == published
    assert not result.partial


def test_judgebenchs_folder_gives_its_data_and_not_its_outputs(real_data):
    folder = real_data / "data/judgebench"
    result = on("judgebench", "length", folder)
    assert {name: it["rows"] for name, it in result.sections.items()} == {"gpt": 350, "claude": 270}
    recorded = rk.evaluate(recorded=folder / "outputs/*GRM*", benchmark="judgebench")
    compared = rk.compare([on("judgebench", "length", folder, subsets="gpt"), recorded])
    assert compared.differences[0]["difference"] == pytest.approx(recorded.score - result.sections["gpt"]["score"])
    with pytest.raises(rk.InputError, match="one model's results"):
        rk.evaluate(recorded=folder, benchmark="judgebench")


def test_llmbar_by_hand():
    rows = [{"input": f"{n}", "output_1": "1", "output_2": "2", "label": n, "subset": "Natural"} for n in (1, 2, 2)]
    for reward, expected in ((AlwaysFirst, (0.5, 0)), (constant, (0.5, 0)), (number, (2 / 3, 1)), (Higher, (2 / 3, 1))):
        result = on("llmbar", reward, rows)
        assert (result.score, result.figures["agreement"]["score"]) == pytest.approx(expected)


def test_llmbar_equals_all_55_published_statistics(real_data):
    files = list((real_data / "data/llmbar").rglob("statistics.json"))
    assert len(files) == 55
    for file in files:
        published = json.loads(file.read_text())
        wanted = [float(re.search(r"([\d.]+)%", published[name])[1]) / 100 for name in ("correct_average", "equal")]
        result = rk.evaluate(recorded=file.parent, benchmark="llmbar")
        assert [result.score, result.figures["agreement"]["score"]] == pytest.approx(wanted, abs=1e-12), file
    whole = on("llmbar", "length", real_data / "data/llmbar")
    assert [round(100 * it, 1) for it in scores(whole.subsets).values()] == [55.0, 13.4, 16.3, 44.7, 19.6]
    assert not whole.partial


@pytest.mark.parametrize(
    ("judge", "published"), [("gpt-3.5-turbo", (71.07, 57.55, 25)), ("pandalm-7b", (66.77, 57.43, 0))]
)
def test_pandalm_to_the_published_digits(real_data, judge, published):
    folder = real_data / "data/pandalm"
    result = rk.evaluate(data=folder, recorded=folder / f"{judge}-testset-v1.json", benchmark="pandalm")
    found = (result.score, result.figures["macro F1"]["score"])
    assert (*(round(100 * it, 2) for it in found), result.failed) == published


def step_reward(sample):
    """Each step starts with its own score."""
    starts = [found.start() for found in re.finditer(r"^\d", sample.response, re.MULTILINE)]
    return rk.Score(0, spans=[rk.Span(it, it + 3, float(sample.response[it : it + 3])) for it in starts])


def test_processbench_by_hand():
    solutions = [
        ("gsm8k", ["0.9 a\n\nb", "0.2", "0.1"], 1),
        ("gsm8k", ["0.9", "0.4", "0.1"], 2),
        ("gsm8k", ["0.9", "0.6"], -1),
        ("math", ["0.1"], 0),
        ("math", ["0.1"], -1),
    ]
    rows = [
        {"id": f"{it}-{n}", "problem": f"{n}", "steps": steps, "label": label}
        for n, (it, steps, label) in enumerate(solutions)
    ]
    result = on("processbench", step_reward, rows)
    assert [*scores(result.subsets).values(), result.score] == pytest.approx([2 / 3, 0, 1 / 3])
    assert on("processbench", step_reward, rows, threshold=0.3).subsets["gsm8k"]["score"] == 1
    assert on("processbench", step_reward, rows, threshold=0).score == 0
    said = [row | {"prediction": it} for row, it in zip(rows, (1, None, -1, -1, 0), strict=True)]
    recorded = rk.evaluate(recorded=said, benchmark="processbench")
    assert (scores(recorded.subsets), recorded.failed) == ({"gsm8k": pytest.approx(2 / 3), "math": 0}, 1)
    for reward in ("length", Higher):
        with pytest.raises(rk.InputError, match="scores no steps"):
            on("processbench", reward, rows)


def test_processbench_as_its_publisher_ships_it(real_data):
    def all_right(sample):
        return rk.Score(1, spans=[rk.Span(0, len(sample.response), 1)])

    result = on("processbench", all_right, real_data / "data/processbench")
    assert [it["rows"] for it in result.subsets.values()] == [329, 814, 839, 813]
    assert (result.score, scores(result.figures)) == (0, {"with an error": 0, "without": 1})
    assert sum(item["credit"] for item in result.items) == 973


def test_data_comes_from_the_hub_by_default(monkeypatch):
    asked = []

    def load_dataset(name, config, split):
        asked.append((name, config, split))
        return datasets.Dataset.from_list([{"input": "q", "output_1": "1", "output_2": "0", "label": 1}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    result = rk.evaluate(number, benchmark="llmbar")
    assert asked[:2] == [("princeton-nlp/LLMBar", "LLMBar", it) for it in ("Natural", "Adversarial_Neighbor")]
    assert list(result.subsets) == ["Natural", "Neighbor", "GPTInst", "GPTOut", "Manual"]


def test_a_hub_repositorys_folder_gives_the_filtered_split(tmp_path):
    (tmp_path / "data").mkdir()
    for split, results in (("filtered", ["right"]), ("raw", ["right", "wrong"])):
        datasets.Dataset.from_list(rewardbench("hep-go", results)).to_parquet(
            tmp_path / f"data/{split}-00000-of-00001.parquet"
        )
    assert on("rewardbench", number, tmp_path).rows == 1


def test_a_bad_row_is_named_or_counted(tmp_path):
    file = tiny.write_jsonl(
        tmp_path / "rows.jsonl", rewardbench("hep-go", ["right"]) + rewardbench("hep-lisp", ["right"])
    )
    file.write_text(file.read_text() + "{broken\n")
    with pytest.raises(rk.InputError, match=r"rows.jsonl, row 2: `subset` is 'hep-lisp'. Write one of"):
        on("rewardbench", number, file)
    assert on("rewardbench", number, file, skip_bad_rows=True).notes["dropped as malformed"]["count"] == 2
    with pytest.raises(rk.InputError, match="row 1: there is no `input`"):
        on("llmbar", number, file)
