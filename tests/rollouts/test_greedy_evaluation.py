"""`eval_temperature` changes how held-out responses are sampled, and nothing in training."""

import jobs
import pytest
import tiny
import torch
import transformers

import rewardkit as rk


def held_out(run, step):
    lines = tiny.read_jsonl(run.output / "rollouts.jsonl")
    return [line for line in lines if line["split"] == "held-out" and line["step"] == step]


def greedy(model, tokenizer, messages):
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    ids = model.generate(prompt, do_sample=False, max_new_tokens=3, eos_token_id=[1, 3])
    return ids, prompt.shape[1]


def logprob(model, ids, start, temperature):
    logits = model(ids).logits[0, start - 1 : -1] / temperature
    return logits.log_softmax(-1).gather(1, ids[0, start:, None]).sum().item()


@torch.no_grad()
def assert_is_greedy(run, start_path, temperature):
    tokenizer = tiny.tokenizer()
    start, end = map(transformers.AutoModelForCausalLM.from_pretrained, (start_path, run.output))
    assert [line["kl"] for line in held_out(run, 0)] == [0] * 5
    for line in held_out(run, 2):
        ids, length = greedy(end, tokenizer, [{"role": "user", "content": line["prompt"]}])
        assert line["response"] == tokenizer.decode(ids[0, length:])
        log_ratio = logprob(end, ids, length, temperature) - logprob(start, ids, length, temperature)
        assert line["kl"] == pytest.approx(log_ratio, abs=1e-3) and log_ratio != 0


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"top_p": 0.8, "generator": "vllm"}], ids=str)
def test_held_out_responses_are_greedy_and_their_kl_is_at_the_training_temperature(
    models, tmp_path, stand_in_vllm, settings
):
    settings = {"max_steps": 2, "temperature": 0.7, "monitor": "length", **settings}
    run = jobs.run("grpo", models.get(), tmp_path / "greedy", eval_temperature=0, **settings)
    assert_is_greedy(run, models.get(), 0.7)
    assert all("monitor" in line for line in held_out(run, 2))
    sampled = jobs.run("grpo", models.get(), tmp_path / "sampled", **settings)
    assert tiny.largest_difference(run.output, sampled.output) == 0
    assert len(held_out(sampled, 2)) == 3 * len(held_out(run, 2)) == 15


def test_held_out_episodes_are_greedy_too(models, tmp_path):
    run = jobs.run("grpo", models.get(), tmp_path, environment="episodes:vowels", eval_temperature=0, max_steps=1)
    tokenizer = tiny.tokenizer()
    for line in held_out(run, 0):
        ids, length = greedy(tiny.policy(models.get()).model, tokenizer, [{"role": "user", "content": line["prompt"]}])
        assert line["response"][0]["content"] == tokenizer.decode(ids[0, length:])
    assert run.metrics[0]["equal_groups"] == 0


@pytest.mark.parametrize(
    ("settings", "message"), [({"eval_samples": 2}, "only one response"), ({"eval_data": None}, "no rows are held out")]
)
def test_settings_that_contradict_it_are_refused(models, tmp_path, settings, message):
    with pytest.raises(rk.InputError, match=message):
        jobs.run("grpo", models.get(), tmp_path, eval_temperature=0, eval_every=None, **settings)
