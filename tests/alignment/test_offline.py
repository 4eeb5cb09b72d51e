import math

import peft
import pytest
import tiny
import torch
import transformers

import rewardkit as rk


@pytest.fixture
def align(models, tmp_path):
    def run(algorithm, name="run", **settings):
        usual = {"model": models.get(), "data": tiny.pairs(16), "learning_rate": 1e-3, "report_samples": 0}
        return rk.align(algorithm, output=tmp_path / name, **{**usual, **settings})

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("dpo", {}),
        ("dpo", {"lora_rank": 4}),
        ("rpo", {}),
        ("rpo", {"variant": "reasoning"}),
        ("rpo", {"variant": "regularized-sum"}),
    ],
)
def test_pair_methods_learn(align, algorithm, settings):
    run = align(
        algorithm, data=tiny.pairs(64), eval_data=tiny.pairs(32, seed=1), epochs=5, learning_rate=5e-3, **settings
    )
    assert run.after["accuracy"] > 0.9


def test_sft_teaches_a_response_and_its_stop(align):
    rows = [{"prompt": row["prompt"], "response": " good cat"} for row in tiny.pairs(32)]
    run = align("sft", data=rows[:24], eval_data=rows[24:], epochs=25, learning_rate=1e-2, report_samples=2)
    assert run.after["loss"] < 0.2 < 4 < run.before["loss"]
    write = transformers.pipeline("text-generation", str(run.output))
    [written] = write([{"role": "user", "content": "the dog"}], max_new_tokens=9, do_sample=False)
    assert written["generated_text"][-1]["content"] == " good cat"
    assert "<div> good cat</div>" in (run.output / "report.html").read_text()


def test_the_sft_loss_is_the_mean_over_response_tokens(align, models):
    path = models.get("gpt2", template=None, pad="</s>")
    rows = [{"prompt": "the", "response": " red cat"}, {"prompt": "a very", "response": ""}]
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    tokenizer = tiny.tokenizer()
    total = 0
    for row, learnt in zip(rows, (3, 1), strict=True):
        ids = tokenizer.encode(row["prompt"] + row["response"] + "</s>")
        total += (
            learnt
            * model(
                torch.tensor([ids]), labels=torch.tensor([[-100] * (len(ids) - learnt) + ids[-learnt:]])
            ).loss.item()
        )
    assert align("sft", model=path, data=rows, micro_batch_tokens=1).metrics[0]["loss"] == pytest.approx(
        total / 4, abs=1e-5
    )


def test_sft_imitates_the_best_response_of_any_layout(align):
    rows = [
        {"prompt": "a", "chosen": "bad", "rejected": "good", "p_chosen": 0.1},
        {"prompt": "b", "responses": ["bad", "good", "ok"], "scores": [0, 2, 1]},
        {"prompt": "c", "response": "good", "label": True},
        {"prompt": "d", "response": "bad", "label": False},
    ]
    mixed = align("sft", data=rows)
    plain = align("sft", "plain", data=[{"prompt": p, "response": "good"} for p in "abc"])
    assert tiny.largest_difference(mixed.output, plain.output) == 0
    assert mixed.data["notes"]["dropped, as their response is undesirable"]["examples"] == ["data, row 4"]


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 2}, {"precision": "bf16"}], ids=str)
def test_the_first_loss_is_ln_2_despite_dropout(align, models, settings):
    for n, path in enumerate([models.get("gpt2", attn_pdrop=0.5, resid_pdrop=0.5), models.get(attention_dropout=0.5)]):
        assert align("dpo", f"{n}", model=path, **settings).metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_the_reference_is_the_starting_adapter_and_stays_so(align, models, tmp_path, lora_rank):
    config = peft.LoraConfig(
        init_lora_weights=False, lora_dropout=0.5, target_modules=["q_proj"], modules_to_save=["embed_tokens"]
    )
    start = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(models.get()), config).eval()
    start.save_pretrained(tmp_path / "adapter")
    row = {"prompt": "the", "chosen": " good", "rejected": " bad"}
    run = align(
        "dpo",
        model=tmp_path / "adapter",
        data=[row],
        eval_data=[row],
        max_steps=10,
        lora_rank=lora_rank,
        chat_template=False,
    )

    def lead(model):
        ids = torch.tensor([tiny.tokenizer().encode(f"the {word}</s>") for word in ("good", "bad")])
        chosen, rejected = model(ids).logits[:, -3:-1].log_softmax(-1).gather(2, ids[:, -2:, None]).sum((1, 2)).tolist()
        return chosen - rejected

    moved = lead(transformers.AutoModelForCausalLM.from_pretrained(run.output)) - lead(start)
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert moved > 0.05
    assert run.after["loss"] == pytest.approx(math.log1p(math.exp(-0.1 * moved)), abs=1e-5)


def prefers_bad(sample):
    return None if sample.prompt.startswith("0") else 3.0 * ("bad" in sample.response)


@pytest.mark.parametrize(("algorithm", "settings"), [("sft", {}), ("dpo", {}), ("rpo", {"variant": "reward-aware"})])
def test_order_and_rewards_can_come_from_a_reward(align, algorithm, settings):
    swapped = [
        {
            "prompt": row["prompt"],
            "chosen": row["rejected"],
            "rejected": row["chosen"],
            "chosen_score": 3,
            "rejected_score": 0,
        }
        for row in tiny.pairs(16)[1:]
    ]
    rewarded = align(algorithm, reward=prefers_bad, **settings)
    labelled = align(algorithm, "labelled", data=swapped, **settings)
    assert tiny.largest_difference(rewarded.output, labelled.output) == 0
    counts = {reason: found["count"] for reason, found in rewarded.data["notes"].items()}
    assert counts == {"dropped, as the reward failed": 1, "put in the other order by the reward": 15}


def test_reward_aware_rpo_refuses_rows_without_rewards(align):
    with pytest.raises(
        rk.InputError, match=r"row 1: .*needs rewards, from chosen_score and rejected_score or from --reward"
    ):
        align("rpo", variant="reward-aware")
