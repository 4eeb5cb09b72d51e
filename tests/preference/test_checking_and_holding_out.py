"""What `data check` counts, and which rows are held out."""

from data_files import CHAT_PAIR, PAIR, assistant, reader, user

import rewardkit as rk
from rewardkit.preference.curation import split


def test_data_check_finds_duplicates_contradictions_and_long_rows():
    flipped = {"prompt": "Q", "chosen": "bad", "rejected": "good"}
    long = {"prompt": "R", "chosen": "w " * 20, "rejected": "w"}
    result = rk.check_data([PAIR, CHAT_PAIR, flipped, long, PAIR | {"rejected": "good", "tie": True}], max_length=10)
    assert (result.rows, result.prompts, result.pairs, result.ties) == (5, 2, 5, 1)
    assert result.duplicates == {"count": 1, "examples": ["data, row 2"]}
    assert result.contradictions == {"count": 1, "examples": ["data, row 3 against data, row 1"]}
    assert (result.cut["examples"], result.identical_replies["examples"]) == (["data, row 4"], ["data, row 5"])
    assert result.longer_wins == (0.5 * 3 + 1) / 4
    assert result.lengths["reply"]["max"] == 20


def test_data_check_counts_a_models_tokens(models):
    rows = [PAIR, {"prompt": "Q", "chosen": " cat" * 30 + " good", "rejected": " cat" * 30 + " bad"}]
    result = rk.check_data(rows, model=models.get(), max_length=24)
    assert (result.cut["examples"], result.erased["examples"]) == (["data, row 2"], ["data, row 2"])


def test_rows_are_held_out_by_first_turn_whatever_their_order():
    rows = [
        PAIR | {"prompt": [user(f"Q{n}"), *[assistant("A"), user("More")] * depth]}
        for n in range(200)
        for depth in (0, 1)
    ]

    def openings(rows, fraction=None):
        return [
            {row.prompt[0]["content"] for row in part}
            for part in split.hold_out(reader(rows).read_to_disk(rows), fraction)
        ]

    train, held_out = openings(rows)
    assert (len(train), len(held_out), train & held_out) == (190, 10, set())
    assert openings(rows[::-1]) == [train, held_out]
    assert openings(rows[2:])[1] == openings(rows, 0)[1] == set()
    assert len(openings(rows[:20], 0.2)[1]) == 2
