"""What a template cannot show stops a command. It is no fault of the row or of the response."""

import pytest
import real_templates
from dialogues import CALLING, PAIR, REASONED

import rewardkit as rk


@pytest.mark.parametrize("skip_bad_rows", [False, True])
@pytest.mark.parametrize(("row", "cure"), [(CALLING, "tools"), (REASONED, "reasoning")])
def test_training_does_not_skip_the_row(models, tmp_path, row, cure, skip_bad_rows):
    with pytest.raises(rk.InputError, match=f"row 2: the chat template.*--chat-template-file {cure}") as raised:
        rk.align("dpo", model=models.get(), data=[PAIR, row], output=tmp_path, skip_bad_rows=skip_bad_rows)
    assert "--skip-bad-rows" not in str(raised.value)


@pytest.mark.parametrize("command", ["score", "evaluate"])
def test_scoring_stops_though_other_rows_have_no_tools(models, command):
    with pytest.raises(rk.ScoringError, match=r"leaves out the tools' definitions.*`chat_template_file`"):
        getattr(rk, command)(models.classifier(), [PAIR] * 30 + [CALLING])


def test_a_response_cannot_stop_scoring_with_its_own_tags(tmp_path):
    model = real_templates.saved_model("qwen3", tmp_path / "model")
    reward = rk.load(rk.train_rm(model=model, data=[PAIR], output=tmp_path / "run", show_reasoning=True))
    [score] = reward.score([rk.Sample("Q", "<think>first<think>second</think>A")])
    assert (score.value, score.response_fault) == (None, True)
