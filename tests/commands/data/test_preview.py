"""`data preview` shows the sequences that training makes, and `data check` counts the rows that would stop it."""

from datetime import date
from html.parser import HTMLParser

import pytest
import real_templates
import tiny
import transformers
from click.testing import CliRunner
from dialogues import AGAIN, CALLING, DIALOGUES, PAIR, PROMPT, REASONED, assistant
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel

import rewardkit as rk
from rewardkit.cli.commands import program
from rewardkit.commands.train import training
from rewardkit.engine.models.loading.source import ModelSource

ASKED = "<turn>user\nQ<end>\n<turn>assistant\n"


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    return real_templates.saved_model("qwen3", tmp_path_factory.mktemp("qwen3"))


@pytest.fixture(autouse=True)
def no_weights(monkeypatch):
    monkeypatch.delattr(ModelSource, "load_unchecked")


def fields(result, *names):
    return [tuple(item[name] for name in names) for item in result.items]


def test_a_policy_learns_each_response_up_to_its_stop(models):
    result = rk.preview_data([PAIR, {"prompt": "Q"}], model=models.get())
    assert fields(result, "text", "trained", "response", "label") == [
        (f"{ASKED}yes<end>", ["yes<end>"], 0, "chosen"),
        (f"{ASKED}no<end>", ["no<end>"], 1, "rejected"),
        (ASKED, [], None, None),
    ]


def test_a_rewritten_dialogue_is_several_items_and_results_carry_no_loss(qwen3):
    dialogue = [{"messages": PROMPT + DIALOGUES["reasoning"]}]
    turns = [[f"<think>\nTHOUGHT-{n}\n</think>\n\nANSWER-{n}<|im_end|>"] for n in (1, 2)]
    assert fields(rk.preview_data(dialogue, model=qwen3), "trained", "sequence") == [(turns[1], 0)]
    every = rk.preview_data(dialogue, model=qwen3, all_turns=True)
    assert fields(every, "trained", "sequence") == [(turns[0], 0), (turns[1], 1)]
    item = rk.preview_data([CALLING | {"chosen": DIALOGUES["tools and reasoning"]}], model=qwen3).items[0]
    assert "RESULT" in item["text"] and ["RESULT" in piece for piece in item["trained"]] == [False, False]


@pytest.mark.parametrize("view", ["policy", "reward"])
@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_the_items_are_the_sequences_of_a_run(tmp_path, monkeypatch, name, view):
    """gpt-oss prints the date. The limit truncates the last row."""
    rows = [CALLING, REASONED | {"rejected": [assistant("B"), AGAIN, assistant("C")]}, PAIR | {"chosen": "long " * 500}]
    settings = {"model": real_templates.saved_model(name, tmp_path / "model"), "data": rows, "max_length": 1500}
    examples = []
    overview = training._overview

    def noting_examples(setup, prepared, held_out):
        examples.extend(sample.example for sample in prepared.requirements.data)
        return overview(setup, prepared, held_out)

    monkeypatch.setattr(training, "_overview", noting_examples)
    arguments, train = (["dpo"], rk.align) if view == "policy" else ([], rk.train_rm)
    train(*arguments, output=tmp_path / "run", dry_run=True, **settings)
    decode = real_templates.tokenizer(name).decode
    expected = [
        (decode(example.prompt + ids), example.is_truncated) for example in examples for ids in example.responses
    ]
    assert fields(rk.preview_data(view=view, **settings), "text", "truncated") == expected
    assert expected[-1][1] and (name == "qwen3" or date.today().isoformat() in expected[0][0])


def test_a_reward_model_is_read_at_one_token(models):
    def first(model, **settings):
        return fields(rk.preview_data([PAIR], model=model, **settings), "text", "trained")[0]

    assert first(models.classifier()) == (f"{ASKED}yes<end>\n", ["\n"])
    assert first(models.get("bert", "MaskedLM")) == ("<s>Q</s>yes</s>", ["<s>"])
    assert first(models.get("bert", "MaskedLM"), input="response") == ("<s>yes</s>", ["<s>"])
    # train-rm takes another pad token, so the chat's last one is read.
    assert first(models.classifier(template=tiny.ENDS_IN_EOS, pad="</s>"))[1] == ["</s>"]


def test_a_piece_keeps_its_leading_space_and_whole_characters(models):
    inner = Tokenizer(WordLevel({"</s>": 0, "▁red": 1, "▁cat": 2}, unk_token="</s>"))
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.decoder = decoders.Metaspace()
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    result = rk.preview_data([{"prompt": "red", "response": " cat"}], model=models.get(), tokenizer=words)
    assert fields(result, "text", "trained") == [("red cat</s>", [" cat</s>"])]
    result = rk.preview_data([{"prompt": "a", "response": "猫"}], model=models.classifier(), chat_template=False)
    assert fields(result, "text", "trained", "trained_tokens") == [("a猫", ["猫"], 1)]


def test_hidden_reasoning_is_counted_and_names_its_flag(qwen3, tmp_path):
    hidden = rk.preview_data([REASONED], model=qwen3, view="reward")
    assert hidden.items[0]["text"] == hidden.items[1]["text"] and "--show-reasoning" in hidden.items[0]["dropped"]
    shown = rk.preview_data([REASONED], model=qwen3, view="reward", show_reasoning=True)
    assert "right" in shown.items[0]["text"] and shown.items[0]["dropped"] is None and not shown.notes

    ranked = {"prompt": "Q", "responses": ["A", "<think>why</think>B", "<think>why</think>C"], "scores": [3, 2, 1]}
    run = rk.train_rm(model=qwen3, data=[REASONED, ranked, PAIR], output=tmp_path, dry_run=True)
    assert {reason: note["count"] for reason, note in run.data["notes"].items()} == {
        "dropped, as the responses differ only in reasoning, which only --show-reasoning shows": 1,
        "with reasoning that only --show-reasoning shows": 1,
    }
    assert "only --show-reasoning shows  2 (" in repr(rk.check_data([REASONED, ranked, PAIR], model=qwen3))


def test_later_rows_are_rendered_only_for_items_and_stop_with_the_cure(models):
    result = rk.preview_data([PAIR, CALLING], model=models.get(), rows=1)
    assert "the first 1 of 2" in repr(result) and "QUESTION" not in repr(result)
    with pytest.raises(rk.InputError, match=r"row 2: the chat template leaves out.*--chat-template-file tools"):
        _ = result.items
    settings = {"chat_template_file": "tools", "max_length": 256, "rows": 1}
    assert (
        "TOWN-1" in rk.preview_data([PAIR, CALLING | {"tools": None}], model=models.get(), **settings).items[2]["text"]
    )


def test_check_counts_rows_that_the_template_cannot_show(models):
    rows = [PAIR, CALLING, CALLING, REASONED]
    result = rk.check_data(rows, model=models.get())
    [(cause, note)] = result.unshown.items()
    assert (note["count"], result.rows) == (2, 2) and "--chat-template-file tools" in cause and cause in repr(result)
    assert not rk.check_data(rows, model=models.get(), chat_template_file="tools").unshown
    [cause] = rk.check_data(rows, model=models.get(), chat_template_file="tools", view="policy").unshown
    assert "--chat-template-file reasoning" in cause


@pytest.mark.parametrize(
    ("command", "settings", "message"),
    [
        ("preview_data", {"show_reasoning": True}, "no effect on the policy view"),
        ("preview_data", {"all_turns": True, "view": "reward"}, "no effect on the reward view"),
        ("preview_data", {"view": "reward"}, "row 1: a reward model needs a response"),
        ("check_data", {"model": None, "chat_template_file": "tools"}, "no effect without `model`"),
    ],
)
def test_settings_and_rows_that_do_not_suit_the_view_are_refused(models, command, settings, message):
    with pytest.raises(rk.InputError, match=message):
        getattr(rk, command)([{"prompt": "Q"}], **{"model": models.get()} | settings)


MARKUP = {"prompt": "<img src=x> &amp; [red]\x1b[2J\r\u202e", "response": "</mark><script>⟧\n"}


@pytest.mark.parametrize(("is_terminal", "no_color"), [(True, ""), (True, "1"), (False, "")])
def test_the_terminal_marks_trained_text_and_escapes_control_characters(models, tmp_path, is_terminal, no_color):
    tiny.write_jsonl(tmp_path / "rows.jsonl", [MARKUP])
    arguments = ["data", "preview", str(tmp_path / "rows.jsonl"), "--model", str(models.get())]
    shown = CliRunner().invoke(program("rewardkit"), arguments, color=is_terminal, env={"NO_COLOR": no_color}).stdout
    assert r"<img src=x> &amp; [red]\x1b[2J\r\u202e<end>" in shown
    if is_terminal and not no_color:
        assert "assistant\n\x1b[32m⟦</mark><script>\\u27e7\x1b[0m\n\x1b[32m<end>⟧\x1b[0m" in shown
    else:
        assert "assistant\n⟦</mark><script>\\u27e7\n<end>⟧" in shown and "\x1b" not in shown


def test_a_notebook_marks_trained_text_and_escapes_markup(models):
    texts = []

    class Parser(HTMLParser):
        def handle_data(self, data):
            texts.append((self.lasttag, data))

    Parser().feed(rk.preview_data([MARKUP], model=models.get())._repr_html_())
    assert texts[-2:] == [
        ("pre", "\n<turn>user\n<img src=x> &amp; [red]\\x1b[2J\\r\\u202e<end>\n<turn>assistant\n"),
        ("mark", "⟦</mark><script>\\u27e7\n<end>⟧"),
    ]
