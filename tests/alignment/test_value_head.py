"""An offline loss with a value head, and the reward that it leaves."""

import pytest
import real_templates
import tiny
import torch
import transformers
from safetensors.torch import load_file
from value_losses import Settings

import rewardkit as rk
from rewardkit.core.steps import BLANK_LINE
from rewardkit.engine.tokens.policy_rendering import PolicyRenderer
from rewardkit.reward_models.value_head import encode_steps

ROWS = [row | {"completions": [" cat dog", " good" if row["labels"][1] else " bad"]} for row in tiny.labelled_steps(72)]


@pytest.fixture
def train(models, tmp_path):
    def run(name="run", **settings):
        usual = {"model": models.get(), "data": ROWS[:8], "max_steps": 2, "batch_size": 4, "report_samples": 0}
        return rk.align(Settings, output=tmp_path / name, **usual | {"learning_rate": 5e-3} | settings)

    return run


def by_hand(folder, prompt, prefix):
    """With transformers alone."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], tokenize=False, add_generation_prompt=True
    )
    ids = tokenizer(text)["input_ids"] + tokenizer(prefix)["input_ids"]
    state = transformers.AutoModel.from_pretrained(folder)(torch.tensor([ids]))[0][0, -1]
    head = load_file(folder / "value_head.tensors")
    return (torch.nn.functional.layer_norm(state, state.shape) @ head["weight"][0] + head["bias"]).sigmoid().item()


@pytest.mark.parametrize(
    ("settings", "folder"),
    [({}, ""), ({"critic": "policy"}, "learners/value"), ({"critic": "policy", "lora_rank": 2}, "learners/value")],
)
def test_the_reward_gives_each_prefix_the_value_that_was_trained(train, settings, folder):
    run = train(eval_data=ROWS[9:10], **settings)
    folder = run.output / folder
    prompt, steps = ROWS[9]["prompt"], ROWS[9]["completions"]
    prefixes = ["", steps[0], "\n\n".join(steps)]
    scores = rk.load(folder).score([rk.Sample(prompt, prefix, finished=False) for prefix in prefixes])
    expected = [by_hand(folder, prompt, prefix) for prefix in prefixes]
    assert len(set(expected)) == 3
    assert [score.value for score in scores] == pytest.approx(expected, abs=1e-5)
    assert [span.reward for span in scores[2].spans] == pytest.approx(expected[1:], abs=1e-5)
    assert run.after["value_loss"] == pytest.approx(((expected[1] - 1) ** 2 + expected[2] ** 2) / 2, abs=1e-5)


@pytest.mark.slow
def test_it_learns_steps_opens_in_eval_and_audit_and_goes_on_in_the_next_run(train):
    run = train(data=ROWS[:56], eval_data=ROWS[56:], max_steps=40, batch_size=8, keep_checkpoints=1)
    assert run.after["value_loss"] < 0.05
    pairs = [row | {"prompt": f"new {row['prompt']}"} for row in tiny.pairs(8)]
    assert rk.evaluate(run.output / "checkpoints" / "step-40", pairs).items == rk.evaluate(run.output, pairs).items
    assert rk.audit(run.output, pairs, only="empty").findings
    again = train(
        "again", model=run.output, eval_data=ROWS[56:], max_steps=1, learning_rate=1e-9, critic_learning_rate=1e-9
    )
    assert again.after["value_loss"] == pytest.approx(run.after["value_loss"], abs=1e-4)


def test_a_prefix_keeps_its_value_where_a_full_stop_and_a_blank_line_are_one_token(train, models):
    """Llama 3's template trims a response, so the line cannot just be added to the text."""
    tokenizer = real_templates.tokenizer("llama3")
    tokenizer.add_tokens([".\n\n"])
    model = transformers.AutoModelForCausalLM.from_pretrained(models.get())
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    reward = rk.load(train(model=model, tokenizer=tokenizer).output)
    prefix, whole = reward.score([rk.Sample("q", " cat.", finished=False), rk.Sample("q", " cat.\n\n good")])
    assert prefix.value == pytest.approx(whole.spans[0].reward, abs=1e-6)


def test_too_long_a_response_is_dropped_in_training_and_has_no_score(train):
    long = {"prompt": "q", "completions": [" good" * 40], "labels": [True]}
    run = train(data=[*ROWS[:4], long], max_length=40, max_steps=1)
    assert run.data["kept"] == 4
    [score] = rk.load(run.output).score([rk.Sample("q", " good" * 40)])
    assert score.value is None and "more than max_length" in score.reason


def test_what_cannot_be_done_is_refused(train, models):
    with pytest.raises(rk.InputError, match="it is a classifier"):
        train(critic=models.classifier())
    with pytest.raises(rk.InputError, match="no effect"):
        train(truncation="end")
    with pytest.raises(rk.InputError, match="has no value head"):
        rk.load({"type": "value-head", "path": models.get()})


@pytest.mark.parametrize(
    ("template", "response", "finished", "first_step"),
    [
        ("llama3", " one\n\ntwo ", True, "one"),
        ("qwen3", "one\n\ntwo", True, "<think>\n\n</think>\n\none"),
        ("qwen3", "<think>\none\n\ntwo", False, "<think>\none"),
        ("deepseek_r1_distill", "one\n\ntwo", False, "one"),
        ("deepseek_r1_distill", "one\n\nand\n</think>\n\ntwo", True, "one"),
    ],
)
def test_steps_are_found_under_real_templates(template, response, finished, first_step):
    tokenizer = real_templates.tokenizer(template)
    renderer = PolicyRenderer(tokenizer, 512, True, [tokenizer.eos_token_id])
    example = encode_steps(renderer, rk.Sample("q", response, finished=finished), BLANK_LINE)
    first, *_, last = (tokenizer.decode(example.responses[0][:end]) for end in example.step_ends)
    assert first == first_step and last.endswith("two")
