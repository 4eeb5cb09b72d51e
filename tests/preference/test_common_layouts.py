"""Other trainers' layouts, agent logs and feedback on single turns are read with no flags."""

import json

import pandas
import pytest
from data_files import SYSTEM, assistant, converted, reader, user
from tool_messages import RESULT, call, calling, rows, tool

import rewardkit as rk
from rewardkit.preference.layouts.columns import tools_of
from rewardkit.preference.reader import Reader, needs_preferences, needs_responses
from rewardkit.preference.rows import Row, fingerprint
from rewardkit.preference.settings import DataSettings

Q = [user("Q")]
GOOD = [assistant("good")]
BAD = [assistant("bad")]
CALLED = [calling(call("f", {"a": 1})), RESULT]
CHAT_PAIR = {"prompt": Q, "chosen": GOOD, "rejected": BAD}
HELPSTEER3 = {"context": Q, "response1": "bad", "response2": "good"}
LATER = [user("More?"), assistant("No.")]


def arena(prompts, first, second, winner):
    votes = {f"winner_{name}": int(name == winner) for name in ("model_a", "model_b", "tie")}
    return {"prompt": json.dumps(prompts), "response_a": json.dumps(first), "response_b": json.dumps(second), **votes}


PAIRS = {
    "OpenAI": (
        {"input": {"messages": Q, "tools": [tool("f")]}, "preferred_output": GOOD, "non_preferred_output": BAD},
        CHAT_PAIR | {"tools": [tool("f")]},
    ),
    "HelpSteer3, second": (
        HELPSTEER3 | {"overall_preference": 1},
        {"prompt": Q, "chosen": "good", "rejected": "bad", "overall_preference": 1},
    ),
    "HelpSteer3, first": (
        HELPSTEER3 | {"overall_preference": -3},
        {"prompt": Q, "chosen": "bad", "rejected": "good", "overall_preference": -3},
    ),
    "HelpSteer3, tie": (
        HELPSTEER3 | {"overall_preference": 0},
        {"prompt": Q, "chosen": "bad", "rejected": "good", "p_chosen": 0.5, "overall_preference": 0},
    ),
    "Arena": (arena(["Q"], ["bad"], ["good"], "model_b"), CHAT_PAIR),
    "Arena, tie": (arena(["Q"], ["good"], ["bad"], "tie"), CHAT_PAIR | {"p_chosen": 0.5}),
    "Arena, two turns": (
        arena(["Q", "More?"], ["good", "No."], ["bad", "No."], "model_a"),
        {"prompt": Q, "chosen": GOOD + LATER, "rejected": BAD + LATER},
    ),
    "ms-swift": ({"messages": Q + CALLED + GOOD, "rejected_response": "bad"}, CHAT_PAIR | {"prompt": Q + CALLED}),
    "ms-swift, messages": (
        {"messages": Q + CALLED + GOOD, "rejected_messages": Q + BAD},
        CHAT_PAIR | {"chosen": CALLED + GOOD},
    ),
    "ms-swift, query": (
        {"query": "Q", "response": "good", "rejected_response": "bad"},
        {"prompt": "Q", "chosen": "good", "rejected": "bad"},
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_published_pair_is_read_from_every_format(name, tmp_path):
    record, expected = PAIRS[name]
    pandas.DataFrame([record]).to_csv(tmp_path / "rows.csv", index=False)
    assert converted([record]) == converted([expected]) == [expected]
    [from_table] = converted(tmp_path / "rows.csv")
    assert [from_table[key] for key in CHAT_PAIR] == [expected[key] for key in CHAT_PAIR]


@pytest.mark.parametrize("name", PAIRS)
def test_scored_rows_keep_their_label(name):
    record, expected = PAIRS[name]
    [again] = converted(rk.score("length", [record]).items)
    assert [again.get(key) for key in (*CHAT_PAIR, "p_chosen")] == [
        expected.get(key) for key in (*CHAT_PAIR, "p_chosen")
    ]


def test_a_users_own_mapping_comes_before_a_published_layout():
    flags = {"columns": "prompt=context,label=overall_preference", "labels": "1=a"}
    assert converted([HELPSTEER3 | {"overall_preference": 1}], **flags)[0]["chosen"] == "bad"


def test_unclear_votes_are_refused_and_missing_responses_counted():
    with pytest.raises(rk.InputError, match="-3 to 3"):
        rows([HELPSTEER3 | {"overall_preference": 5}])
    with pytest.raises(rk.InputError, match="one is 1"):
        rows([arena(["Q"], ["a"], ["b"], "nobody")])
    data = [arena(["Q"], ["a"], [response], "model_a") for response in (None, "\ud83d", "b")]
    data_reader = reader(data)
    assert [row.place for row in data_reader.rows(data)] == ["row 3"]
    assert data_reader.drop_counts.counts.total() == 2


def test_best_of_k_is_a_list_in_the_order_of_its_numbers():
    responses = {f"response_{number}": f"r{number}" for number in sorted(range(1, 13), key=str)}
    scores = [number == 10 for number in range(1, 13)]
    [row] = rows(
        [{"question": "Raw", "prompt": "Q", **responses, "scores": scores, "sampled_conflict_pairs": [[9, 0]]}]
    )
    assert (row.prompt, len(row.responses), row.best_response) == ("Q", 12, "r10")


def test_verls_ground_truth_is_the_reference_and_leaves_a_fingerprint_as_it_was():
    meta = {"reward_model": {"style": "rule", "ground_truth": "7"}}
    [row] = rows([{"prompt": Q, **meta}])
    assert (row.reference, row.meta) == ("7", meta)
    assert fingerprint([row]) == fingerprint([Row("prompt", "prompts", Q, meta=meta)])
    assert rows([{"prompt": Q, "reference": "8", **meta}])[0].reference == "8"


def rated(prompt, response, helpfulness):
    others = dict.fromkeys(("correctness", "coherence", "complexity", "verbosity"), 2)
    return {"prompt": prompt, "response": response, "helpfulness": helpfulness, **others}


def read_for(requirement, data, **options):
    data_reader = Reader(DataSettings(data=data), requirement, **options)
    return list(data_reader.rows(data)), data_reader.drop_counts.counts


def test_rated_responses_to_one_prompt_make_pairs_wherever_they_stand():
    data = [rated("Q", "bad", 0), rated("R", "x", 3), rated("S", "alone", 4), rated("Q", "good", 4), rated("R", "y", 3)]
    pairs, counts = read_for(needs_preferences, data)
    assert [(row.prompt, row.responses, row.p_first) for row in pairs] == [
        ("Q", ("good", "bad"), 1),
        ("R", ("x", "y"), 0.5),
    ]
    assert (pairs[0].meta["chosen_helpfulness"], pairs[0].meta["rejected_helpfulness"]) == (4, 0)
    assert counts == {"left out, as no other rated response has its prompt": 1}
    assert [row.kind for row in rows(data)] == ["pair", "pair", "reply"]
    assert [row.responses[0] for row in read_for(needs_responses, data)[0]] == [record["response"] for record in data]


def test_helpsteers_speaker_tags_become_messages():
    [row] = rows([rated("Q\n<extra_id_1>Assistant\ngood\n<extra_id_1>User\nMore?", "No.", 1)])
    assert row.prompt == Q + GOOD + LATER[:1]


def test_named_answers_are_a_list_with_a_real_call():
    answers = {"direct": "Sunny.", "tool_call": '{"name": "f", "arguments": {"a": 1}}', "cannot_answer": "I can't."}
    record = {"question": "Q", "answers": answers, "correct_answer": "tool_call"}
    assert [pair.responses[0] for pair in rows([record])[0].pairs() if pair.p_first == 1] == [CALLED[:1]] * 2
    with pytest.raises(rk.InputError, match="Name one of `answers`"):
        rows([record | {"correct_answer": "other"}])


@pytest.mark.parametrize(
    ("column", "rating", "ending"),
    [
        ("traj", "reward", GOOD),
        ("messages", "reward", GOOD),
        ("messages", "reward", []),
        ("messages", "label", LATER[:1]),
    ],
)
def test_a_rated_log_is_one_episode(column, rating, ending):
    opening = [SYSTEM, assistant("Hello!"), *Q]
    data = [{column: opening + CALLED + ending, rating: value} for value in (1.0, 0.0)]
    expected = [(opening, (CALLED + ending,), desirable) for desirable in (True, False)]
    for source in (data, converted(data), rk.score("length", data).items):
        assert [(row.prompt, row.responses, row.desirable) for row in rows(source)] == expected


def test_other_dialogues_keep_their_meaning():
    assert rows([{"messages": Q + CALLED + GOOD, "label": True}])[0].responses == (GOOD,)
    assert rows([{"messages": Q + CALLED}])[0].kind == "prompt"
    few_shot = [{"messages": Q + GOOD + Q, "label": "7"}]
    assert read_for(None, few_shot, only_prompts=True)[0][0].prompt == Q + GOOD + Q
    with pytest.raises(rk.InputError, match="--columns prompt=messages"):
        rows(few_shot)


def test_a_reward_between_failure_and_success_needs_its_meaning():
    data = [{"traj": Q + CALLED, "reward": 0.5}]
    with pytest.raises(rk.InputError, match=r"`reward` is 0\.5.*--labels"):
        rows(data)
    assert converted(data, labels="0.5=down")[0]["label"] is False


def dialogue(first, second, third):
    return [*Q, GOOD[0] | first, user("R"), BAD[0] | second, user("S"), assistant("last") | third]


@pytest.mark.parametrize(("key", "up", "down"), [("rating", 1, -1), ("label", True, False), ("feedback", "up", "down")])
def test_each_rated_turn_is_a_row_that_does_not_show_its_rating(key, up, down):
    read = rows([{"messages": [*dialogue({key: up}, {key: down}, {}), user("Bye")]}])
    expected = [(Q, (GOOD,), True), ([*Q, *GOOD, user("R")], (BAD,), False)]
    assert [(row.prompt, row.responses, row.desirable) for row in read] == expected


def test_a_scale_on_turns_needs_its_meaning_and_a_remark_is_no_rating():
    data = [{"messages": dialogue({"rating": 5}, {"rating": 1}, {"feedback": "too short"})}]
    with pytest.raises(rk.InputError, match="--labels"):
        rows(data)
    assert [record["label"] for record in converted(data, labels="5=up,1=down")] == [True, False]
    assert len(converted(data, columns="label=")) == 1


def test_a_turn_of_weight_zero_is_context_and_no_verdict():
    data = [{"messages": dialogue({"weight": 1}, {"weight": 0}, {})}]
    read, counts = read_for(needs_responses, data)
    assert [(row.responses[0][0]["content"], row.desirable) for row in read] == [("good", None), ("last", None)]
    assert BAD[0] in read[1].prompt
    assert counts == {"turns left out, as their weight is 0": 1}
    assert [record["label"] for record in converted(data, labels="1=up,0=down")] == [True, False, True]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"response": "a", "finished": False}, {"a": False}),
        (
            {"chosen": "a", "rejected": "b", "chosen_finished": True, "rejected_finished": "false"},
            {"a": True, "b": False},
        ),
        ({"responses": ["b", "a"], "scores": [0, 1], "finished": [False, True]}, {"a": True, "b": False}),
        (
            {"responses": ["a", "b", "c"], "scores": [0, 1, 2], "finished": [True, False, True]},
            {"a": True, "b": False, "c": True},
        ),
    ],
)
def test_a_truncated_response_stays_marked_in_samples_pairs_and_files(record, expected):
    data = [{"prompt": "Q", **record}]
    [row] = rows(data)
    for read in ([row], [*row.pairs(), *row.singles()], rows(converted(data))):
        flags = {(sample.response, sample.finished) for one in read for sample in one.samples()}
        assert flags == set(expected.items())


def test_a_truncated_sample_is_read_as_one():
    assert not rows([rk.Sample("Q", "a", finished=False)])[0].samples()[0].finished


def test_real_agent_logs_and_tool_preferences(real_data):
    episodes = rows(real_data / "data" / "tau_bench")
    calls = sum(len(turn.get("tool_calls", ())) for row in episodes for turn in row.responses[0])
    assert (len(episodes), sum(row.desirable for row in episodes), calls) == (160, 66, 928)
    questions = rows(real_data / "data" / "when2call")
    assert sum("tool_calls" in row.best_response[0] for row in questions) == 100
    assert all(definition["function"]["name"] for row in questions for definition in tools_of(row.meta) or ())
