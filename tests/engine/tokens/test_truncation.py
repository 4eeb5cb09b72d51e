import pytest
import tiny

import rewardkit as rk
from rewardkit.engine.settings import TruncationSettings
from rewardkit.engine.tokens.examples import encode_rows
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.preference.drop_counts import DropCounts
from rewardkit.preference.rows import Row


@pytest.mark.parametrize(
    ("limits", "prompt", "expected"),
    [
        ({}, "012345", ["2345", "6789"]),
        ({"truncation": "end"}, "012345", ["012345", "67"]),
        ({"truncation": "end"}, "01234567", None),
        ({"truncation": "drop"}, "012345", None),
        ({"truncation": "drop", "max_prompt_length": 2}, "012345", ["45", "6789</s>"]),
    ],
)
def test_what_a_long_row_loses_is_chosen_and_counted(limits, prompt, expected):
    tokenizer = tiny.tokenizer()
    renderer = PolicyRenderer(tokenizer, 8, False, [tokenizer.eos_token_id])
    counts = DropCounts()
    samples = encode_rows([Row("reply", "", prompt, ("6789",))], renderer, counts, limits=TruncationSettings(**limits))
    texts = [list(map(tokenizer.decode, [it.example.prompt, *it.example.responses])) for it in samples]
    [note] = counts.lines()
    assert texts == [expected] * bool(expected) and ("dropped" in note) == (expected is None)


@pytest.mark.parametrize(
    ("flags", "trained"),
    [
        ({}, "A<end>"),
        ({"whole_text": True}, "A<end>\n"),
        ({"prompt_loss": True}, "user\nQ<end>\n<turn>assistant\nA<end>\n"),
    ],
)
def test_a_preview_shows_what_each_way_of_rendering_learns(models, flags, trained):
    [item] = rk.preview_data([{"prompt": "Q", "response": "A"}], model=models.get(), **flags).items
    assert item["trained"] == [trained]
