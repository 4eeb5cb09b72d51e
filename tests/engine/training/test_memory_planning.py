"""A run fits itself to its devices, and that never changes its result."""

import jobs
import launchers
import pytest
import tiny
import torch
import transformers

import rewardkit as rk
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.networks import Network
from rewardkit.engine.tokens.packing import Example, split_example


def rankings(count, seed=0):
    return [
        {"prompt": row["prompt"], "responses": [row["chosen"], row["rejected"], " yes no"], "scores": [2, 1, 0]}
        for row in tiny.pairs(count, seed)
    ]


@pytest.fixture
def sequences_in_a_pass(monkeypatch):
    counts = []
    states = Network.states
    monkeypatch.setattr(
        Network, "states", lambda network, rows, *rest: counts.append(len(rows)) or states(network, rows, *rest)
    )
    monkeypatch.setattr("rewardkit.engine.distributed.placement.choose_forward_mode", shared_without_a_check)
    return counts


def shared_without_a_check(network, **_):
    network.forward_mode = type(network.forward_mode).SHARED
    return "shared-prefix forward mode"


def test_a_group_is_split_in_order_but_not_for_a_few_tokens():
    group = Example([1] * 10, [[2] * 30, [3] * 30, [4] * 10, [5] * 70])
    assert [len(piece.responses) for piece in split_example(group, 50, shared=True)] == [1, 2, 1]
    assert [len(piece.responses) for piece in split_example(group, 50, shared=False)] == [1, 1, 1, 1]
    pair = Example([1] * 2000, [[2] * 30, [3] * 30])
    assert split_example(pair, 50, shared=True) == [pair]


@pytest.mark.parametrize(
    ("job", "settings"),
    [
        ("p3o", {"group_size": 5, "max_new_tokens": 6}),
        ("dpo", {}),
        ("dpo-lora", {}),
        ("critique", {"own_critiques": 0}),
        ("reward", {"data": rankings(11), "whole_rankings": True, "length_head": True}),
    ],
)
def test_a_group_that_is_split_has_the_same_gradient(models, tmp_path, sequences_in_a_pass, job, settings):
    settings = {"max_steps": 3, **settings, **({} if job in ("reward", "critique") else {"report_samples": 0})}
    unsplit = jobs.run(job, models.get(), tmp_path / "whole", **settings)
    sequences_in_a_pass.clear()
    split = jobs.run(job, models.get(), tmp_path / "split", micro_batch_tokens=1, **settings)
    assert sequences_in_a_pass.count(1) > len(sequences_in_a_pass) / 2
    assert tiny.largest_difference(unsplit.output, split.output) < 1e-6
    launchers.assert_same_logs(unsplit.output, split.output, 1e-4)


def with_little_memory(monkeypatch, most_tokens):
    """A long pass fails on its way back, when the head already has its gradient."""
    states = Network.states

    def fail(gradient):
        raise torch.OutOfMemoryError("CUDA out of memory")

    def limited(network, sequences, wanted):
        hidden = states(network, sequences, wanted)
        if hidden.requires_grad and sum(map(len, sequences)) > most_tokens:
            hidden.register_hook(fail)
        return hidden

    monkeypatch.setattr(Network, "states", limited)


@pytest.mark.parametrize(("job", "settings"), [("dpo", {}), ("ppo", {"minibatches": 1, "update_epochs": 1})])
def test_a_pass_that_runs_out_of_memory_is_halved(models, tmp_path, monkeypatch, job, settings):
    usual = jobs.run(job, models.get(), tmp_path / "usual", max_steps=3, **settings)
    with_little_memory(monkeypatch, 60)
    halved = jobs.run(job, models.get(), tmp_path / "halved", max_steps=3, **settings)
    assert any("ran out of memory" in warning for warning in halved.warnings)
    assert tiny.largest_difference(usual.output, halved.output) < 1e-6


def test_one_sequence_that_runs_out_of_memory_stops_the_run(models, tmp_path, monkeypatch):
    monkeypatch.setattr("rewardkit.engine.distributed.placement.choose_forward_mode", shared_without_a_check)
    with_little_memory(monkeypatch, 1)
    with pytest.raises(rk.TrainingError, match=r"out of memory.*--activation-checkpointing"):
        jobs.run("dpo", models.get(), tmp_path)


SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN = {"1.5B": (1536, 8960, 28, 12, 2), "7B": (3584, 18_944, 28, 28, 4), "72B": (8192, 29_568, 80, 64, 8)}


@pytest.fixture
def qwen(tmp_path, monkeypatch):
    """A config in a published size, with no weights."""
    monkeypatch.setattr(ModelSource, "load", lambda *args, **kwargs: pytest.fail("a model was loaded"))

    def described(size):
        fields = dict(zip(SIZES, QWEN[size], strict=True))
        transformers.Qwen2Config(vocab_size=152_064, **fields).save_pretrained(tmp_path / size)
        tiny.tokenizer().save_pretrained(tmp_path / size)
        return {"model": tmp_path / size, "output": tmp_path / "run"}

    return described


def long_pairs(tokens):
    return [{"prompt": f"{n}", "chosen": " red" * tokens, "rejected": " cat" * tokens} for n in range(16)]


@pytest.mark.parametrize(
    ("size", "processes", "tokens", "settings", "expected"),
    [
        ("1.5B", 8, 100, {}, ("ddp", False, False)),
        ("7B", 8, 100, {}, ("fsdp", False, False)),
        ("7B", 1, 8000, {"lora_rank": 16}, ("ddp", True, False)),
        ("7B", 1, 8000, {"lora_rank": 16, "activation_checkpointing": False}, ("ddp", False, True)),
    ],
)
def test_the_estimate_chooses_what_was_left_open(qwen, size, processes, tokens, settings, expected):
    planning = {"dry_run": True, "plan_device": "cuda", "plan_processes": processes, "device_memory": 79}
    run = rk.align("dpo", data=long_pairs(tokens), max_length=8192, **qwen(size), **planning, **settings)
    choices = run.memory["choices"]
    assert (choices["strategy"], choices["activation_checkpointing"], choices["splits"]) == expected
    assert run.memory["peak_bytes"] < 79 << 30
    assert f"micro-batches of {choices['micro_batch_tokens']:,} tokens" in repr(run)


def test_a_job_that_cannot_fit_is_refused_with_flags_that_make_it_fit(qwen):
    job = {"data": long_pairs(100), **qwen("7B"), "device_memory": 79}
    with pytest.raises(rk.InputError, match=r"would not fit.*It would fit with --lora-rank 16\."):
        rk.align("dpo", **job)
    assert not job["output"].exists()
    plan = {**job, "dry_run": True, "plan_device": "cuda"}
    cures = rk.align("dpo", **plan).memory["cures"]
    assert cures == ["--offload-frozen --offload-optimizer", "--lora-rank 16", "--strategy fsdp on 4 devices"]
    for cure in ({"offload_frozen": True, "offload_optimizer": True}, {"lora_rank": 16}, {"plan_processes": 4}):
        assert "Would be refused" not in repr(rk.align("dpo", **plan, **cure))


@pytest.mark.parametrize(("size", "expected"), [("1.5B", ("ddp", None)), ("7B", ("fsdp", 8)), ("72B", ("fsdp", None))])
def test_on_several_nodes_a_model_is_sharded_within_each_if_that_fits(qwen, size, expected):
    plan = {"dry_run": True, "plan_device": "cuda", "plan_processes": 64, "device_memory": 79}
    run = rk.align("dpo", data=long_pairs(100), **qwen(size), **plan)
    assert (run.memory["choices"]["strategy"], run.memory["choices"].get("shard_group_size")) == expected
    assert ("sharded in groups of 8" in repr(run)) == (size == "7B")


def test_a_shard_group_holds_a_whole_model_and_saving_holds_a_shard(qwen):
    plan = {"data": long_pairs(100), **qwen("72B"), "dry_run": True, "plan_device": "cuda", "device_memory": 79}
    grouped = rk.align("dpo", **plan, plan_processes=64, shard_group_size=8).memory
    assert grouped["held"] == rk.align("dpo", **plan, plan_processes=8, strategy="fsdp").memory["held"]
    assert grouped["cures"][0] == "--shard-group-size 64"
    assert grouped["saving_bytes"] < 7 << 30


def test_a_model_too_large_to_sample_from_locally(qwen):
    plan = {"data": long_pairs(100), **qwen("72B"), "dry_run": True, "plan_device": "cuda", "plan_processes": 64}
    offline = repr(rk.align("dpo", **plan, device_memory=79))
    assert "no samples for the report" in offline and "Would be refused" not in offline
    assert rk.align("grpo", **plan, reward="length", device_memory=79).memory["cures"][0] == "--generator vllm-server"


def test_unusual_models_are_planned_for_or_else_run_unplanned(models, tmp_path, monkeypatch):
    reward = jobs.run("mixture-frozen", models.get("deberta-v2", "MaskedLM"), tmp_path / "reward", max_steps=1).output
    job = {"model": models.get("gemma4_text"), "reward": reward, "max_steps": 1}
    assert jobs.run("p3o", output=tmp_path / "dry", **job, dry_run=True).memory["held"]["reward weights"] > 0
    monkeypatch.setattr("rewardkit.engine.training.memory.model_shape.stacks", lambda model: model.unheard_of)
    assert "no memory is planned" in jobs.run("p3o", output=tmp_path / "run", **job).warnings[0]


def test_a_run_prints_its_plan(models, tmp_path, capsys):
    jobs.run("reward", models.get(), tmp_path, max_steps=1)
    assert "memory: micro-batches of 1,024 tokens; activation checkpointing off; about" in capsys.readouterr().err
