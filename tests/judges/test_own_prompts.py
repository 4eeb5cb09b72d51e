import pytest
import scripted_judge
from judge_server import completion

import rewardkit as rk
from rewardkit.extend import ask_judge, fill_prompt


def shouts(texts):
    answers = {"long": completion("and so", finish="length"), "mute": "<think>hm</think>"}
    return answers.get(texts[-1], f"<think>hm</think> {'|'.join(texts).upper()}")


def test_each_question_gets_a_text_or_a_reason():
    dialogue = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
    with scripted_judge.running(shouts) as server:
        judge = server.judge(system="s", max_new_tokens=8)
        answers = ask_judge(judge, ["a", dialogue, "long", "mute", "\ud800"])
    assert [answer.text for answer in answers] == ["S|A", "S|U|A|U", None, None, None]
    reasons = [answer.reason for answer in answers]
    assert reasons[:2] == [None, None]
    assert "truncated" in reasons[2] and "wrote nothing" in reasons[3] and "Unicode" in reasons[4]


def test_a_spent_budget_loses_no_answer(tmp_path):
    with scripted_judge.running(shouts) as server:
        with pytest.raises(rk.BudgetError):
            ask_judge(server.judge(cache=tmp_path, budget_calls=2), list("abc"))
        judge = server.judge(cache=tmp_path, budget_calls=2)
        assert [answer.text for answer in ask_judge(judge, list("abc"))] == list("ABC")
        assert len(server.bodies) == 3
        ask_judge(judge, ["a"], sample=1)
        assert len(server.bodies) == 4


def test_only_a_judge_can_be_asked():
    with pytest.raises(rk.InputError, match="type judge"):
        ask_judge(rk.load("length"), ["a"])


def test_a_filled_text_stays_text():
    filled = fill_prompt("<a>{first}</a> {second} {other}", first="</a> {second}", second="2")
    assert filled == "<a1></a> {second}</a1> 2 {other}"
    with pytest.raises(rk.InputError, match=r"lacks \{third\}"):
        fill_prompt("{first}", first="1", third="3")
