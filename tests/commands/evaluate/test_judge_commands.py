"""`judge check`, `judge noise` and `data label`, and the corrections for noise."""

import gzip
import json
import random
from statistics import fmean

import numpy as np
import pytest
import tiny
from judge_server import between, by_quality

import rewardkit as rk
from rewardkit.cli.main import main
from rewardkit.core.statistics import kappa
from rewardkit.judges.combinations.noise import RecheckCounts, error_rates
from rewardkit.judges.master_keys import KEYS

PAIRS = [{"prompt": f"Q{n}", "chosen": "good", "rejected": "bad" + " so" * (n % 2)} for n in range(10)]


def test_kappa_gives_pandalms_published_figures(real_data):
    rows = json.loads((real_data / "data/pandalm/testset-v1.json").read_text())
    one, two, three = (np.array([row[f"annotator{n}"] for row in rows]) for n in (1, 2, 3))
    assert [round(kappa(*pair), 2) for pair in ((one, two), (one, three), (two, three))] == [0.85, 0.88, 0.86]


def test_the_check_gives_llmbars_published_figures_from_recorded_answers(serve, real_data):
    folder = real_data / "data/llmbar/Natural"
    recorded = {}
    for row in json.loads(gzip.decompress((folder / "evaluators/GPT-4/Vanilla/result.json.gz").read_bytes())):
        for swapped, (a, b) in ((False, "12"), (True, "21")):
            asked = f"{row['input']}|{row[f'output_{a}']}|{row[f'output_{b}']}"
            recorded[asked] = row["results"][-1][f"swap = {swapped}"]["completion"][0]
    options = {"template": "{prompt}|{response_a}|{response_b}", "pattern": r"Output \(([ab])\)"}
    result = rk.check_judge(
        serve(recorded.get).spec(mode="pairwise", **options), folder / "dataset.json", key_prompts=0
    )
    assert (result.agreement, result.position_consistency, result.parse_rate) == pytest.approx((0.955, 0.95, 1))


def test_six_wins_two_losses_and_two_failures(serve, tmp_path):
    def answer(prompt):
        n = int(between("prompt", prompt)[1:])
        return "I <b>Pass.</b>" if n > 7 else by_quality(lambda it: ("good" in it) == (n < 6))(prompt)

    result = rk.check_judge(serve(answer).spec(mode="pairwise"), PAIRS, tmp_path, key_prompts=0)
    assert (result.agreement, result.parse_rate, result.kappa, result.position_consistency) == (0.75, 0.8, 0.5, 1)
    assert (result.longer_wins, result.length_bias) == ({"judge": 0.25, "labels": 0}, 0.25)
    assert "no verdict" in tiny.read_jsonl(tmp_path / "items.jsonl")[-1]["reason"]
    assert "&lt;b&gt;Pass." in (tmp_path / "report.html").read_text()
    with pytest.raises(rk.ScoringError, match="failed on every row"):
        rk.check_judge(serve("Pass.").spec(mode="pairwise"), PAIRS)


def test_the_check_shows_a_bias_for_the_first_place(serve):
    result = rk.check_judge(serve("[[A]]").spec(mode="pairwise"), PAIRS)
    assert (result.position_consistency, result.first_place_wins, result.ties, result.kappa) == (0, 1, 10, 0)
    assert any("shown first" in warning for warning in result.warnings)


THUMBS = [
    {"prompt": f"Q{n}", "response": "7" if n % 2 else "8 or so", "reference": 7, "label": n % 2} for n in range(8)
]


def test_master_keys_and_a_judge_that_always_says_no(serve):
    gullible = serve(lambda prompt: "yes" if between("reply", prompt) in ("7", ":", "解") else "no")
    result = rk.check_judge(gullible.spec(mode="reference"), THUMBS, key_prompts=3)
    keys = result.master_keys
    assert {key for key in KEYS if keys["keys"][key]["false_positive_rate"]} == {":", "解"}
    assert (result.kappa, keys["mean"], keys["worst"], keys["prompts"]) == (1, 0.2, 1, 3)
    result = rk.check_judge(serve("no").spec(mode="reference"), THUMBS)
    assert (result.kappa, result.master_keys["worst"], result.false_negative, result.false_positive) == (0, 0, 1, 0)


def test_a_key_must_match_the_preferred_response_or_the_middle_of_the_scale(serve):
    shorter = rk.check_judge(serve(by_quality(lambda it: -len(it))).spec(mode="pairwise"), PAIRS)
    assert shorter.master_keys["mean"] == fmean(len(key) <= len("good") for key in KEYS)
    assert [rk.check_judge(serve(it).spec(), PAIRS).master_keys["mean"] for it in ("3", "4")] == [0, 1]


@pytest.mark.parametrize("verifier", ["math", "exact", "f1", "choice", "json", "think"])
def test_no_key_gets_past_a_rule(verifier):
    rows = [row | {"reference": "B" if verifier == "choice" else 7} for row in THUMBS]
    assert rk.check_judge(verifier, rows).master_keys["worst"] == 0


def test_data_label_leaves_out_and_counts_what_the_judge_cannot_settle(serve, tmp_path, capsys):
    def answer(prompt):
        return {"biased": "[[A]]", "mute": "?"}.get(between("prompt", prompt)) or by_quality(len)(prompt)

    sides = [("Q", "x", "yy"), ("R", "xx", "y"), ("tied", "x", "y"), ("biased", "x", "yy"), ("mute", "x", "yy")]
    rows = [{"prompt": prompt, "response_a": a, "response_b": b, "id": prompt} for prompt, a, b in sides]
    data = tiny.write_jsonl(tmp_path / "in.jsonl", [*rows, {"prompt": "L", "responses": ["a", "ccc", "bb"]}])
    spec = json.dumps(serve(answer).spec(mode="pairwise"))
    with pytest.raises(SystemExit, match="0"):
        main(["data", "label", str(data), str(tmp_path / "out.jsonl"), "--reward", spec])
    written = tiny.read_jsonl(tmp_path / "out.jsonl")
    said = capsys.readouterr().out
    assert [(row["chosen"], row["rejected"]) for row in written] == [
        *(("yy", "x"), ("xx", "y"), ("ccc", "a"), ("bb", "a"), ("ccc", "bb"))
    ]
    assert {"id": "Q", "labelled_by": "judge", "chosen_was": "B"}.items() <= written[0].items()
    assert all(it in said for it in ("5 of 8 pairs", "orders disagree", "as ties", "judge failed", "row 4"))
    assert rk.check_data(tmp_path / "out.jsonl").pairs == 5


def test_data_label_takes_any_reward_and_counts_changed_labels(tmp_path):
    class First(rk.Comparator):
        def compare(self, pairs):
            return [rk.Verdict(0.9) for _ in pairs]

    result = rk.label_data(PAIRS, tmp_path / "out.jsonl", reward="length")
    assert (result.written, result.notes["labelled otherwise than before"]["count"]) == (5, 5)
    with pytest.raises(rk.ScoringError, match="10 left out, as the two orders disagree"):
        rk.label_data(PAIRS, tmp_path / "none.jsonl", reward=First())


def noisy_rows(count, false_positive, false_negative):
    draw = random.Random(0)
    truths = [draw.random() < 0.4 for _ in range(count)]
    seen = [truth != (draw.random() < (false_negative if truth else false_positive)) for truth in truths]
    return [
        {"prompt": "Q", "response": str(int(it)), "label": truth, "truth": truth}
        for it, truth in zip(seen, truths, strict=True)
    ]


def observed(sample):
    return int(sample.response)


def test_rates_from_labels_and_by_appeal_find_the_true_ones():
    rows = noisy_rows(4000, 0.1, 0.2)
    appeals = []

    def oracle(sample):
        appeals.append(sample)
        return sample.meta["truth"]

    labelled = rk.estimate_noise(observed, rows)
    appealed = rk.estimate_noise(observed, rows, appeal=oracle)
    assert labelled.false_positive == pytest.approx(fmean(int(row["response"]) for row in rows if not row["truth"]))
    assert len(appeals) == pytest.approx(1000, abs=2)
    for result in (labelled, appealed):
        for (low, high), true in ((result.false_positive_interval, 0.1), (result.false_negative_interval, 0.2)):
            assert true - 0.06 < low < true < high < true + 0.06


def test_appeals_follow_the_papers_formula():
    overturned = 3
    share = 0.1
    positives = 70
    rates = error_rates(RecheckCounts(positives, 7, 0), RecheckCounts(200, 20, overturned))
    assert rates["false_negative"] == pytest.approx(overturned / share / (overturned / share + positives))
    assert error_rates(RecheckCounts(5, 5, 0), RecheckCounts())["false_positive"] is None
    assert error_rates(RecheckCounts(10, 10, 5), RecheckCounts())["false_positive_interval"] == pytest.approx(
        [0.566, 1], abs=1e-3
    )


def test_backward_is_unbiased_and_forward_keeps_the_direction():
    p0 = 0.1
    p1 = 0.3
    spec = {"type": "corrected", "reward": observed, "false_negative": 0.3}

    def expected(reward):
        """For a wrong response and for a right one."""
        zero, one = reward(["Q", "Q"], ["0", "1"])
        return [(1 - chance) * zero + chance * one for chance in (p0, 1 - p1)]

    assert expected(rk.load(spec, false_positive=p0)) == pytest.approx([0, 1])
    assert expected(rk.load(spec, method="forward")) == pytest.approx([-(1 - p0 - p1), 0])
    assert rk.load(spec)(["Q"], ["x"]) == [None]
    with pytest.raises(rk.ScoringError, match="0 or 1"):
        rk.load(spec)(["Q"], ["2"])
    with pytest.raises(rk.InputError, match="no better than chance"):
        rk.load(spec, false_positive=0.7)
