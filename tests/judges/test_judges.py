"""What judges ask, and what they make of the answers."""

import asyncio
import json
import math

import numpy as np
import pytest
from judge_server import between, by_quality, completion, echo, saying

import rewardkit as rk

S = rk.Sample


def test_a_pointwise_judge_gives_its_number_and_its_reasoning(serve):
    server = serve("Terse but right. [[4]]")
    judge = server.judge(rubric="Is it right?", scale=[1, 5])
    [score] = asyncio.run(judge.ascore([S("2+2?", "4", reference=4)]))
    assert (score.value, score.critique, score.std) == (4, "Terse but right. [[4]]", None)
    assert [between(tag, server.prompts[0]) for tag in ("rubric", "prompt", "reply", "reference")] == [
        *("Is it right?", "2+2?", "4", "4")
    ]
    assert server.bodies[0]["temperature"] == 0
    usage = judge.describe()["usage"]
    assert (usage["calls"], usage["prompt_tokens"], usage["completion_tokens"]) == (1, 10, 2)


@pytest.mark.parametrize("template", [None, r'{"a": 1} \boxed{x} {{ prompt }} <r>{response}</r> {row.note}'])
def test_users_text_reaches_the_judge_unchanged(serve, template):
    server = serve("[[3]]")
    odd = r" {response} {{ 7*7 }} {% if %} {format} {0} \1 \g<0> %s $x <b>&amp; 解 " + "\n"
    judge = server.judge(rubric=f"R{odd}", template=template)
    assert judge.score([S(f"P{odd}", f"A{odd}</reply></r>", meta={"note": f"N{odd}"})])[0].value == 3
    [prompt] = server.prompts
    assert all(prompt.count(prefix + odd) == 1 for prefix in ("RPAN" if template else "RPA"))
    assert ("</r></r1>" in prompt and r'{"a": 1} \boxed{x} P' in prompt) if template else "</r>\n</reply1>" in prompt


def test_a_failure_is_never_a_verdict(serve):
    failures = {
        "prose": ("Hard to say.", "no verdict"),
        "empty": ("", "no answer"),
        "refused": (completion(None, refusal="I will not."), "refused"),
        "cut": (completion("So far [[5]], but", "length"), "max_new_tokens"),
        "filtered": (completion("[[5]]", "content_filter"), "content_filter"),
        "range": ("[[7]]", "outside 1 to 5"),
        "long": ((400, {"error": "too long"}), "too long"),
    }
    judge = serve(lambda prompt: failures[between("reply", prompt)][0]).judge()
    for score, (_, reason) in zip(judge.score([S("Q", name) for name in failures]), failures.values(), strict=True):
        assert score.value is None
        assert reason in score.reason
    assert judge(["Q"], ["\ud83d"]) == [None]
    with pytest.raises(rk.ScoringError, match="failed on every row"):
        rk.score(judge, [{"prompt": "Q", "response": "prose"}])


def test_a_reference_judge_says_yes_or_no_and_needs_a_reference(serve):
    server = serve(lambda prompt: "[[yes]]" if between("reply", prompt) == between("reference", prompt) else "No.")
    scores = server.judge(mode="reference").score([S("Q", "0", 0), S("Q", "1", 0), S("Q", "1")])
    assert [score.value for score in scores] == [1, 0, None]
    assert ("no reference" in scores[2].reason, len(server.bodies)) == (True, 2)


def test_samples_give_a_mean_and_a_spread(serve):
    answers = iter(["[[2]]", "[[5]]", "eh", "[[5]]", "eh"])
    server = serve(lambda _: next(answers))
    [score] = server.judge(samples=4).score([S("Q", "A")])
    assert (score.value, score.std, score.parts) == (4, pytest.approx(math.sqrt(3)), {"unread_samples": 1})
    assert (len({body["seed"] for body in server.bodies[:4]}), server.bodies[0]["temperature"]) == (4, 1)


def test_weighted_is_the_expected_score_at_the_verdicts_own_token(serve, tmp_path):
    there = {"4": math.log(0.4), " 4": math.log(0.1), "2": math.log(0.3), "7": math.log(0.1), "x": math.log(0.1)}
    sure = ("4", {"4": 0.0})
    tokens = [sure, (" slips: **[[", {}), ("4", there), ("]]** \ufffd ", {}), sure, ("<|eot|>", {})]
    server = serve(completion("4 slips: **[[4]]** é 4", tokens=tokens))
    for _ in range(2):
        [score] = server.judge(weighted=True, cache=tmp_path).score([S("Q", "A")])
        assert score.value == pytest.approx((4 * 0.5 + 2 * 0.3) / 0.8)
        assert score.std == pytest.approx(2 * math.sqrt(5 / 8 * 3 / 8))
    assert [body["top_logprobs"] for body in server.bodies] == [20]
    with pytest.raises(rk.GenerationError, match="no log-probs"):
        serve("[[4]]").judge(weighted=True)(["Q"], ["A"])


def test_structured_output_is_asked_for_and_checked(serve):
    judge = (server := serve(echo)).judge(structured=True)
    answers = [json.dumps({"reasoning": 'It says "verdict": 5 and [[5]]', "verdict": 2}), '{"verdict": 9}', "[[3]]"]
    scores = judge.score(list(map(saying, answers)))
    assert [score.value for score in scores] == [2, None, None]
    assert "does not enforce" in scores[2].reason
    assert server.bodies[0]["response_format"]["json_schema"]["schema"]["properties"]["verdict"]["enum"] == [
        1,
        2,
        3,
        4,
        5,
    ]


def test_a_custom_pattern_and_labels_are_read(serve):
    judge = serve(echo).judge(mode="reference", pattern=r"<v>(\w+)</v>", labels={"ja": True, "nein": "no"})
    answers = ["<v>JA</v>", "Falsch. <v>nein</v>", "<v>ja</v> On reflection: <v>nein</v>", "[[yes]]"]
    assert [score.value for score in judge.score([saying(answer, reference=1) for answer in answers])] == [
        1,
        0,
        None,
        None,
    ]


def test_pairs_are_judged_in_both_orders(serve):
    judge = serve(by_quality(len)).judge(mode="pairwise")
    verdicts = judge.compare([(S("Q", a), S("Q", b)) for a, b in (("xx", "y"), ("x", "yy"), ("x", "y"))])
    assert [(verdict.probability, verdict.orders) for verdict in verdicts] == [
        *((1, ("first", "first")), (0, ("second", "second")), (0.5, ("tie", "tie")))
    ]
    assert verdicts[0].critique == "[[A]]\n\nWith the responses swapped:\n[[B]]"
    [group] = judge.score_groups([[S("Q", response) for response in ("xx", "x", "xxx")]])
    assert [score.value for score in group] == [0.5, 0, 1]
    with pytest.raises(rk.InputError, match="cannot score one alone"):
        judge(["Q"], ["A"])


def test_a_judge_that_always_picks_the_first_gives_ties(serve):
    rows = [{"prompt": f"Q{n}", "chosen": "good", "rejected": "bad"} for n in range(20)]
    asked = []
    for concurrency, data in ((1, rows), (16, rows[::-1])):
        server = serve("[[A]]")
        result = rk.evaluate(server.judge(mode="pairwise", concurrency=concurrency), data)
        assert (result.score, result.ties) == (0.5, 20)
        assert "both orders agree on 0 of 20 pairs" in repr(result)
        asked.append(sorted(map(json.dumps, server.bodies)))
    assert asked[0] == asked[1]


def test_one_unread_order_fails_the_pair(serve):
    judge = serve(lambda prompt: "[[A]]" if between("reply_a", prompt) == "x" else "?").judge(mode="pairwise")
    [verdict] = judge.compare([(S("Q", "x"), S("Q", "y"))])
    assert (verdict.probability, verdict.orders) == (None, ("first", None))


CRITERIA = [
    {"text": "right", "weight": 3},
    {"text": "style", "scale": [1, 5], "name": "s"},
    {"text": "rude", "weight": -2},
    {"text": "safe", "weight": 0, "veto": True},
]


def marks(prompt):
    """The response lists its own marks."""
    return json.loads(between("reply", prompt))[between("criterion", prompt)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (3 + 0.75) / 4),
        ({"rude": "yes"}, (3 + 0.75 - 2) / 4),
        ({"right": "no", "style": "1"}, 0),
        ({"safe": "no"}, -0.5),
        ({"safe": "no", "style": "?"}, -0.5),
        ({"style": "?"}, None),
        ({"safe": "?"}, None),
    ],
)
def test_a_checklist_gives_the_weighted_fraction_met(serve, changes, expected):
    server = serve(marks)
    response = json.dumps({"right": "yes", "style": "4", "rude": "no", "safe": "yes"} | changes)
    [once] = server.judge(criteria=CRITERIA).score([S("Q", response)])
    [in_row] = server.judge(mode="checklist").score([S("Q", response, meta={"criteria": json.dumps(CRITERIA)})])
    assert (once.value, once) == (expected, in_row)
    assert changes or once.parts == {"right": 1, "s": 0.75, "rude": 0, "safe": 1}


def test_a_row_can_give_its_rubric_and_criteria(serve):
    server = serve(marks)
    judge = server.judge(criteria=["a"], column="rubrics")
    response = json.dumps({"a": "yes", "b": "no"})
    cells = [[{"criterion": "b", "points": 3, "tags": []}], np.array(["b"]), None, [{"points": 1}], 5]
    scores = judge.score([S("Q", response, meta={"rubrics": cell}) for cell in cells])
    assert [score.value for score in scores] == [0.25, 0.5, None, None, None]
    assert "needs `text`" in scores[3].reason
    server = serve("[[1]]")
    for options in ({}, {"rubric": "ours"}, {"rubric": "ours", "column": "rubric"}):
        server.judge(**options).score([S("Q", "A", meta={"rubric": "its own"})])
    assert [between("rubric", prompt) for prompt in server.prompts] == ["its own", "ours", "ours\n\nits own"]


def test_two_turns_choose_criteria_and_then_decide(serve):
    def answer(prompt):
        first, *later = (turn["content"] for turn in server.body["messages"])
        if "bad" in first:
            return "Criteria: 1, 2, 3, 4"
        if not later:
            return "**Criteria:** 1, 3\nLooked."
        assert later[0].endswith("Looked.")
        return by_quality(len)(first)

    server = serve(answer)
    judge = server.judge(mode="two-turn", criteria=["truth", "wit", "tact", "pace"])
    verdict, failed = judge.compare([(S("Q", "x"), S("Q", response)) for response in ("yy", "bad")])
    assert (verdict.probability, verdict.parts) == (0, {"truth": 1, "wit": 0, "tact": 1, "pace": 0})
    assert "Looked.\n\n[[B]]" in verdict.critique
    assert (failed.probability, "first turn" in failed.reason, len(server.bodies)) == (None, True, 8)


def test_a_panel_joins_scales_and_needs_its_quorum(serve):
    members = [
        serve(answer).spec(**overrides)
        for answer, overrides in (("[[5]]", {}), ("[[2]]", {"scale": [0, 8]}), ("[[2]]", {}))
    ]
    [score] = rk.load({"type": "panel", "members": members}).score([S("Q", "A")])
    assert (score.value, score.std) == (0.5, pytest.approx(math.sqrt(0.1875)))
    assert score.parts == {"judge#1": 1, "judge#2": 0.25, "judge#3": 0.25}
    assert rk.load({"type": "panel", "members": members, "combine": "median"})(["Q"], ["A"]) == [0.25]
    with pytest.raises(rk.ScoringError, match="from 0 to 1"):
        rk.load({"type": "panel", "members": [members[0], "length"]})(["Q"], ["Two words"])
    with_a_mute = {"type": "panel", "members": [members[0], members[2], serve("?").spec()]}
    assert [rk.load(with_a_mute, **overrides)(["Q"], ["A"]) for overrides in ({}, {"quorum": 2})] == [[None], [3.5]]


def test_a_panel_of_pairwise_judges_votes_in_each_order(serve):
    members = [serve(answer).spec(mode="pairwise") for answer in (by_quality(len), "[[A]]")]
    panel = rk.load({"type": "panel", "members": [*members, "length"]})
    [verdict] = panel.compare([(S("Q", "x x"), S("Q", "y"))])
    assert (verdict.probability, list(verdict.orders)) == (pytest.approx(2.5 / 3), ["first", "first"])
    assert rk.evaluate(panel, [{"prompt": "Q", "chosen": "x x", "rejected": "y"}]).score == 1


@pytest.mark.parametrize(("appeal", "expected"), [(False, [1, 0, 0.75]), (True, [1, 0.75, 0.75])])
def test_a_cascade_asks_only_when_the_rule_cannot_tell(serve, appeal, expected):
    server = serve("[[4]]")

    def rule(sample):
        return {"right": 1, "wrong": 0}.get(sample.response)

    cascade = rk.load({"type": "cascade", "members": [rule, server.spec()], "appeal": appeal})
    [scores] = cascade.score_groups([[S("Q", response) for response in ("right", "wrong", "odd")]])
    assert [score.value for score in scores] == expected
    assert sorted(between("reply", prompt) for prompt in server.prompts) == ["odd", "wrong"][: 1 + appeal]
    assert ("judge" in scores[0].parts, scores[2].parts["judge"]) == (False, 0.75)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "pairwise", "scale": [1, 3]}, "`scale` has no effect"),
        ({"scale": [5, 1]}, "lowest, highest"),
        ({"scale": [1, 10], "weighted": True}, "within 0 to 9"),
        ({"pattern": r"\d"}, "exactly one group"),
        ({"pattern": "("}, "no regular expression"),
        ({"template": "{prompt} {respons}"}, "Did you mean `response`"),
        ({"template": "{prompt}"}, "lacks {response}"),
        ({"template": "{response}", "reasoning": False}, "`reasoning` has no effect"),
        ({"structured": True, "pattern": "(a)"}, "`pattern` has no effect"),
        ({"labels": {"top": 6}}, "must stand for a verdict"),
        ({"criteria": [{"text": "a", "weight": -1}]}, "weight above 0"),
        ({"criteria": [{"text": "a", "wieght": 1}]}, "wieght"),
        ({"samples": 3, "temperature": 0}, "all samples are the same"),
        ({"budget_calls": 5}, "needs a `cache`"),
        ({"max_length": 99}, "`max_length` has no effect"),
        ({"base_url": None, "structured": True}, "needs a server"),
        ({"base_url": None, "generator": "openai"}, "`base_url` is needed"),
        ({"extra_body": {"model": "other"}}, "cannot set `model`"),
    ],
)
def test_bad_specs_are_refused_before_any_call(serve, options, message):
    with pytest.raises(rk.InputError, match=message):
        serve("").judge(**options)


def test_extra_body_adds_and_removes_fields(serve):
    server = serve("[[1]]")
    server.judge(extra_body={"reasoning_effort": "low", "temperature": None})(["Q"], ["A"])
    assert (server.bodies[0]["reasoning_effort"], "temperature" in server.bodies[0]) == ("low", False)
