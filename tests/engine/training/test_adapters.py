"""LoRA's targets and dropout, and a PeftModel's own adapter, against peft itself."""

import copy
import json
import math

import interruptions
import jobs
import peft
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import rewardkit as rk
from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.models.adapters.own_adapter import adopt_adapter
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Example
from rewardkit.engine.training.adapters import lora_dropout
from rewardkit.generation.generator import Request, Sampling
from rewardkit.generation.local.blend import BlendedGenerator
from rewardkit.generation.local.generator import LocalGenerator

ROW = {"prompt": "the", "chosen": " good", "rejected": " bad"}
IDS = torch.tensor([tiny.tokenizer().encode(f"the {word}</s>") for word in ("good", "bad")])
EXAMPLES = [Example([5, 6, 7], [[8, 9, 10], [11, 12]]), Example([5, 13], [[14, 15, 16]])]


def stock(path, task="CausalLM", **options):
    return getattr(transformers, f"AutoModelFor{task}").from_pretrained(path, **options)


@torch.no_grad()
def margin(model):
    """log p(chosen) - log p(rejected) for `ROW`."""
    logprobs = model.eval()(IDS).logits[:, -3:-1].log_softmax(-1)
    chosen, rejected = logprobs.gather(2, IDS[:, -2:, None]).sum((1, 2)).tolist()
    return chosen - rejected


def dpo(model, output, **settings):
    usual = {"data": [ROW], "eval_data": [ROW], "max_steps": 3, "chat_template": False, "report_samples": 0}
    return rk.align("dpo", model=model, output=output, **{**usual, "learning_rate": 3e-3, **settings})


def assert_saved_as_trained(run, base_path, start):
    """The last evaluation's loss is DPO's for the saved adapter, and for the merged weights, against `start`."""
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert run.after["loss"] < math.log(2) - 1e-3
    for saved in (peft.PeftModel.from_pretrained(stock(base_path), run.output / "adapter"), stock(run.output)):
        expected = math.log1p(math.exp(-0.1 * (margin(saved) - margin(start))))
        assert run.after["loss"] == pytest.approx(expected, abs=1e-5)


def moved(adapted):
    """Every weight of the adapter is moved from where peft starts it."""
    torch.manual_seed(1)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return adapted


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("targets", ["q_proj,v_proj", "layers.1.mlp.up_proj,lm_head", "embed_tokens,k_proj"])
def test_targets_are_the_layers_that_peft_would_adapt(models, tmp_path, targets):
    path = models.get(tie_word_embeddings=True)
    run = dpo(path, tmp_path, lora_rank=2, lora_targets=targets)
    theirs = peft.get_peft_model(stock(path), peft.LoraConfig(target_modules=targets.split(",")))
    expected = peft.get_peft_model_state_dict(theirs, save_embedding_layers=False)
    assert load_file(tmp_path / "adapter" / "adapter_model.safetensors").keys() == expected.keys()
    assert run.paths["policy"] == "shared-prefix forward mode"
    assert_saved_as_trained(run, path, stock(path))
    reopened = tiny.policy(tmp_path / "adapter").model
    assert margin(reopened) == pytest.approx(margin(stock(tmp_path)), abs=1e-4)


def test_a_target_that_matches_nothing_is_refused_before_any_weights_load(models, tmp_path):
    with pytest.raises(rk.InputError, match=r"^`lora_targets` names proj, .*q_proj, .*down_proj, lm_head, or all-lin"):
        dpo(models.get(), tmp_path, lora_rank=2, lora_targets=["q_proj", "proj"], dry_run=True)
    with pytest.raises(rk.InputError, match="`lora_targets` has no effect without `lora_rank`"):
        dpo(models.get(), tmp_path, lora_targets="q_proj")


def test_the_memory_plan_counts_the_targets(models, tmp_path):
    held = dpo(models.get(), tmp_path, lora_rank=2, lora_targets="q_proj,v_proj", dry_run=True).memory["held"]
    adapted = peft.get_peft_model(stock(models.get()), peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    assert held["policy gradients"] == 4 * adapted.get_nb_trainable_parameters()[0]


def test_four_bits_reach_the_layers_that_have_no_adapter(models, tmp_path):
    run = dpo(models.get(), tmp_path, lora_rank=2, lora_targets="q_proj", load_in_4bit=True)
    name = "model.layers.0.mlp.up_proj.weight"
    first_block = tiny.weights(tmp_path)[name].flatten()[:64]
    assert len(first_block.unique()) <= 16
    assert torch.allclose(first_block, tiny.weights(models.get())[name].flatten()[:64], atol=0.06)
    assert run.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("targets", [["q_proj", "down_proj"], ["up_proj", "lm_head"]])
def test_decoding_sees_adapters_on_some_layers(models, targets):
    policy = tiny.policy(models.get())
    policy.add_lora(2, 4, targets=targets)
    moved(policy)
    Placement(torch.device("cpu")).checked(policy, 64)
    [[completion]] = LocalGenerator(policy, []).generate([Request([5, 6, 7], 1, 0)], Sampling(5, 0.0))
    expected = policy.model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=5, do_sample=False)
    assert policy.efficient_layers
    assert completion.ids == expected[0, 3:].tolist()


def with_dropout(path, recompute=False):
    torch.manual_seed(0)
    policy = tiny.policy(path)
    policy.add_lora(2, 4, targets=["all-linear", "lm_head"], lora_dropout=0.25)
    Placement(torch.device("cpu"), recompute=recompute).checked(moved(policy), 64)
    return policy


def test_dropout_is_drawn_from_the_step_and_spares_the_reference(models):
    policy = with_dropout(models.get())
    random_state = torch.get_rng_state()

    def read(step):
        with lora_dropout(policy, 0, step):
            return policy(EXAMPLES)

    plain = policy(EXAMPLES)
    assert torch.equal(read(1), read(1))
    assert not torch.allclose(read(1), read(2), atol=1e-3)
    assert not torch.allclose(read(1), plain, atol=1e-3)
    assert torch.equal(policy(EXAMPLES), plain)
    assert torch.equal(torch.get_rng_state(), random_state)
    with lora_dropout(policy, 0, 1):
        kept = policy.model.lm_head.lora_dropout["default"](torch.ones(10_000)) > 0
        assert kept.float().mean() == pytest.approx(0.75, abs=0.02)
        with policy.without_adapters():
            assert torch.allclose(policy(EXAMPLES), tiny.policy(models.get())(EXAMPLES), atol=1e-5)


def test_recomputed_layers_and_logits_draw_the_same_masks(models, monkeypatch):
    """Against a finite difference, which needs no backward pass."""
    monkeypatch.setattr(Policy, "logit_rows_at_once", 3)
    policy = with_dropout(models.get(), recompute=True)
    weights = [weight for weight in policy.parameters() if weight.requires_grad]
    with lora_dropout(policy, 0, 1):
        policy(EXAMPLES).sum().backward()
        norm = float(torch.nn.utils.get_total_norm([weight.grad for weight in weights]))
        totals = []
        for distance in (0.01, -0.02):
            for weight in weights:
                weight.data += distance * weight.grad / norm
            totals.append(policy(EXAMPLES).sum().item())
    assert (totals[0] - totals[1]) / 0.02 == pytest.approx(norm, rel=2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("job", ["dpo-lora", "reward-lora"])
def test_a_run_with_dropout_resumes_exactly(models, tmp_path, job):
    settings = {"max_steps": 3, "save_every": 1, "lora_dropout": 0.3, "micro_batch_tokens": 22}
    settings |= {"report_samples": 0} if job == "dpo-lora" else {}
    whole = jobs.run(job, models.get(), tmp_path / "whole", **settings)
    with pytest.raises(SystemExit):
        jobs.run(
            job, models.get(), tmp_path / "resumed", callbacks=interruptions.after(1, interruptions.die), **settings
        )
    resumed = jobs.run(job, models.get(), tmp_path / "resumed", **settings)
    without = jobs.run(job, models.get(), tmp_path / "without", **settings | {"lora_dropout": 0})
    assert tiny.largest_difference(whole.output, resumed.output) == 0
    assert tiny.largest_difference(whole.output, without.output) > 1e-5


def test_an_evaluation_has_no_dropout(models, tmp_path):
    run = dpo(models.get(), tmp_path, lora_rank=2, lora_dropout=0.5)
    assert_saved_as_trained(run, models.get(), stock(models.get()))
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["lora_dropout"] == 0.5


def test_online_methods_refuse_dropout(models, tmp_path):
    with pytest.raises(rk.InputError, match="old and new log-probs differ"):
        jobs.run("grpo", models.get(), tmp_path, lora_rank=2, lora_dropout=0.1)


def own(path, task="CausalLM", name="default", **config):
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": ["q_proj", "down_proj"], **config})
    return moved(peft.get_peft_model(stock(path, task), config, name))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "config",
    [
        {"task_type": "CAUSAL_LM", "lora_dropout": 0.5, "name": "mine"},
        {"use_rslora": True, "rank_pattern": {"down_proj": 1}, "layers_to_transform": [1]},
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "input_layernorm"], "target_modules": ["embed_tokens", "v_proj"]},
    ],
    ids=lambda config: next(iter(config)),
)
def test_a_peft_model_trains_its_own_adapter_against_its_starting_state(models, tmp_path, config):
    path = models.get(tie_word_embeddings=True)
    start = own(path, **config)
    before = copy.deepcopy(start.state_dict())
    assert abs(margin(start) - margin(stock(path))) > 0.005
    run = dpo(start, tmp_path, report_samples=1)
    assert_saved_as_trained(run, path, start)
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    theirs = peft.get_peft_model_state_dict(start, adapter_name=start.active_adapter, save_embedding_layers=False)
    assert {name: weight.shape for name, weight in saved.items()} == {name: w.shape for name, w in theirs.items()}
    assert not any(torch.equal(saved[name], theirs[name]) for name in saved)
    untouched = "model.layers.0.mlp.up_proj.weight"
    assert torch.equal(tiny.weights(tmp_path)[untouched], tiny.weights(path)[untouched])
    assert start.state_dict().keys() == before.keys()
    assert all(torch.equal(weight, before[name]) for name, weight in start.state_dict().items())


@torch.no_grad()
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    "config", [{"target_modules": ["q_proj", "embed_tokens"]}, {"use_dora": True, "modules_to_save": ["lm_head"]}]
)
def test_a_sharded_policy_samples_its_reference_from_the_adapter_that_it_started_with(models, config):
    start = own(models.get(tie_word_embeddings=True), **config)
    policy = tiny.policy(start.eval())
    policy.adapted = [adopt_adapter(policy.model, start, [], 0.0, keeps_start=True)]
    moved(policy).is_sharded = True  # so that it samples from a merged copy
    generator = BlendedGenerator(policy, policy, [], 1.0)
    with generator.awake():
        [[completion]] = generator.generate([Request([5, 6, 7], 1, (0,))], Sampling(5))
    logprobs = start(torch.tensor([[5, 6, 7, *completion.ids]])).logits[0, 2:-1].log_softmax(-1)
    assert completion.logprobs == pytest.approx(logprobs[range(5), completion.ids].tolist(), abs=1e-4)


def test_dora_takes_dropout_when_it_is_asked_for(models, tmp_path):
    run = dpo(own(models.get(), use_dora=True), tmp_path, lora_dropout=0.5, max_steps=1)
    assert abs(run.metrics[0]["loss"] - math.log(2)) > 1e-4


@pytest.mark.parametrize(("job", "settings"), [("ppo", {"critic": "policy"}), ("nash-md", {})])
def test_an_online_run_measures_its_kl_from_the_starting_adapter(models, tmp_path, job, settings):
    run = jobs.run(job, own(models.get()), tmp_path, max_steps=3, report_samples=0, **settings)
    assert run.metrics[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert abs(run.metrics[2]["kl"]) > 1e-5
    trained = peft.PeftModel.from_pretrained(stock(models.get()), tmp_path / "adapter")
    assert margin(trained) == pytest.approx(margin(stock(tmp_path)), abs=1e-5)


def test_sft_takes_the_steps_that_torch_takes_on_the_peft_model(models, tmp_path):
    start = own(models.get()).eval()
    rows = [{"prompt": "the", "response": " good"}]
    settings = {"max_steps": 3, "learning_rate": 0.01, "schedule": "constant", "max_grad_norm": 0, "report_samples": 0}
    rk.align("sft", model=start, data=rows, output=tmp_path, chat_template=False, **settings)
    optimizer = torch.optim.AdamW(start.parameters(), 0.01, weight_decay=0)
    for _ in range(3):
        torch.nn.functional.cross_entropy(start(IDS[:1]).logits[0, -3:-1], IDS[0, -2:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    torch.testing.assert_close(saved, peft.get_peft_model_state_dict(start), atol=1e-4, rtol=0)


@pytest.mark.parametrize("has_head", [True, False])
def test_a_reward_model_trains_a_peft_models_adapter(models, tmp_path, has_head):
    path = models.classifier() if has_head else models.get(pad="<pad>")
    start = own(path, "SequenceClassification", task_type="SEQ_CLS") if has_head else own(path, task_type="CAUSAL_LM")
    jobs.run("reward", start, tmp_path, max_steps=2, learning_rate=1e-3)
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    for name, weight in peft.get_peft_model_state_dict(start).items():
        assert 0 < (saved[name] - weight).abs().max() < 3e-3
    trained = peft.PeftModel.from_pretrained(stock(path, "SequenceClassification", num_labels=1), tmp_path / "adapter")
    assert torch.allclose(trained(IDS).logits, stock(tmp_path, "SequenceClassification")(IDS).logits, atol=1e-5)


def test_given_a_rank_a_peft_model_is_merged_under_new_adapters(models, tmp_path):
    start = own(models.get())
    run = dpo(start, tmp_path, lora_rank=2)
    assert not (tmp_path / "adapter").exists()
    expected = math.log1p(math.exp(-0.1 * (margin(stock(tmp_path)) - margin(start))))
    assert run.after["loss"] == pytest.approx(expected, abs=1e-5)


def test_an_adapter_that_cannot_be_trained_as_peft_would_is_refused_by_name(models, tmp_path):
    ia3 = peft.get_peft_model(stock(models.get()), peft.IA3Config())
    merged = own(models.get())
    merged.merge_adapter()
    for model, settings, message in [
        (own(models.get(), bias="all"), {}, "`bias='all'`"),
        (own(models.get(), init_lora_weights="pissa"), {}, "`init_lora_weights='pissa'`"),
        (ia3, {}, "this one is IA3"),
        (merged, {}, "neither merged nor disabled"),
        (own(models.get()), {"lora_alpha": 4}, "`lora_alpha` has no effect on a PeftModel"),
    ]:
        with pytest.raises(rk.InputError, match=message):
            dpo(model, tmp_path, dry_run=True, **settings)
    with pytest.raises(rk.InputError, match="own adapter cannot be trained with `ensemble` heads"):
        jobs.run("reward", own(models.get()), tmp_path, members=2, ensemble="heads")
