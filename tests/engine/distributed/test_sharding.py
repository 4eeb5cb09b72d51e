"""Two real processes, under each strategy, end with the result of one."""

import shutil
import sys

import jobs
import launchers
import pytest
import tiny
import transformers

import rewardkit as rk

pytestmark = pytest.mark.slow

NAMES = {"ddp": "DDP", "fsdp": "FSDP2", "zero2": "ZeRO-2", "zero3": "ZeRO-3"}
# The step after which each is stopped. PPO's first is its critic's warm-up, so its policy has no optimiser state yet.
RESUMED = {"reward": 3, "dpo-lora": 3, "rpo-lean": 3, "ppo": 1, "p3o": 3}
VARIANTS = (
    *("encoder", "plain-path", "tied-cached", "four-bit", "reward-models", "reward-critic", "relabelled"),
    *("split-experts", "critic-first", "multimodal", "bf16"),
)


def order(models, name):
    """The arguments of `jobs.run`."""
    gate = {"type": "gate", "reward": models.classifier(), "otherwise": -99, "threshold": 0}
    gate["must_pass"] = [{"type": "sum", "members": [models.classifier("bert"), models.classifier("gpt2", pad=None)]}]
    variants = {
        "encoder": {"job": "reward", "model": models.get("bert", "MaskedLM")},
        "plain-path": {"job": "dpo", "model": models.get("bloom")},
        "tied-cached": {"job": "dpo", "model": models.get("gpt2"), "reference_cache": "cache"},
        "four-bit": {"job": "reward-lora", "load_in_4bit": True, "activation_checkpointing": True},
        "reward-models": {"job": "p3o", "reward": gate, "offload_frozen": True, "max_steps": 2},
        "reward-critic": {"job": "ppo", "reward": models.classifier(), "critic": "reward", "max_steps": 2},
        "relabelled": {"job": "dpo", "reward": models.classifier()},
        # Some pairs are split, and some are not.
        "split-experts": {"job": "dpo", "model": models.get("gpt_oss"), "router_aux_loss_coef": 1, "token_budget": 22},
        "critic-first": {"job": "ppo", "minibatches": 1, "update_epochs": 1},
        "multimodal": {"job": "p3o", "model": models.multimodal("gemma3"), "max_steps": 2},
        "bf16": {"job": "ppo-lora", "precision": "bf16", "activation_checkpointing": True, "max_steps": 1},
    }
    # The third step has a single row.
    length = {"eval_every": 6} if name in RESUMED else {"max_steps": 3}
    return {"model": models.get(), **length, **variants.get(name, {"job": name})}


def placed(order, folder):
    cache = {"reference_cache": f"{folder}-cache"} if "reference_cache" in order else {}
    return {name: value for name, value in order.items() if name != "token_budget"} | cache | {"output": folder}


def in_micro_batches(order, folder):
    return placed(order, folder) | {"micro_batch_tokens": order.get("token_budget", 40)}


@pytest.fixture(scope="module")
def alone(models, tmp_path_factory):
    """Each job in one process and one micro-batch."""
    folder = tmp_path_factory.mktemp("alone")
    return lambda name: (
        folder / name if (folder / name).exists() else jobs.run(**placed(order(models, name), folder / name)).output
    )


@pytest.fixture(scope="module", params=NAMES)
def two(request, models, tmp_path_factory):
    """torchrun does every job, and stops some half way. Accelerate's launcher then finishes those."""
    strategy = request.param
    folder = tmp_path_factory.mktemp(request.param)
    unbroken = [in_micro_batches(order(models, name), folder / name) for name in (*jobs.JOBS, *VARIANTS)]
    halves = [in_micro_batches(order(models, name), folder / f"{name}-resumed") for name in RESUMED]
    stopped = [half | {"stop_after": step} for half, step in zip(halves, RESUMED.values(), strict=True)]
    lone_row = placed(order(models, "reward"), folder / "one-row") | {"eval_data": tiny.pairs(1), "max_steps": 1}
    orders = [job_order | {"strategy": strategy} for job_order in (*unbroken, *stopped, lone_row)]
    launchers.carry_out(launchers.torchrun(), folder, orders)
    shutil.copytree(folder / "reward-resumed", folder / "unfinished")
    # Without a GPU, Accelerate's launcher starts several processes only for a sharded config.
    launcher = launchers.torchrun() if strategy == "ddp" else launchers.accelerate(strategy)
    _, stderr = launchers.carry_out(launcher, folder, halves)
    assert stderr.count("resuming after step") == len(RESUMED)
    return folder, f"{NAMES[strategy]} over 2 processes"


@pytest.mark.parametrize("name", [*jobs.JOBS, *VARIANTS[:-1]])
def test_two_processes_end_with_the_weights_of_one(alone, two, name):
    folder, strategy = two
    assert launchers.strategy_of(folder / name) == strategy
    difference = tiny.largest_difference(alone(name), folder / name)
    print(f"{strategy}, {name}: {difference:.1e}")
    assert difference < 1e-6
    launchers.assert_same_logs(alone(name), folder / name, 1e-4)


def test_the_comparison_has_clipping_movement_and_the_shared_path(alone, models):
    for name in ("reward", "dpo", "ppo", "p3o"):
        assert max(line["grad_norm"] for line in tiny.read_jsonl(alone(name) / "metrics.jsonl")) > 0.5
        start, end = (tiny.weights(run)["model.layers.0.mlp.up_proj.weight"] for run in (models.get(), alone(name)))
        assert (start - end).abs().max() > 1e-4
        assert "shared-prefix forward mode" in (alone(name) / "run.yaml").read_text()


def test_bf16_stays_near_one_process(alone, two, models):
    first, other = (tiny.read_jsonl(run / "metrics.jsonl")[0] for run in (alone("bf16"), two[0] / "bf16"))
    assert (other["kl"], other["ratio"]) == (0, pytest.approx(1, abs=0.02))
    assert other["grad_norm"] == pytest.approx(first["grad_norm"], rel=0.5)
    assert tiny.largest_difference(two[0] / "bf16", models.get()) > 1e-4


@pytest.mark.parametrize("name", ["reward", "reward-lora", "reward-lora/adapter", "encoder"])
def test_the_result_loads_in_one_process_with_equal_scores(alone, two, name):
    job, _, part = name.partition("/")
    texts = ["the cat", "a tree"], [" runs good", " bad"]
    assert rk.load(two[0] / name)(*texts) == pytest.approx(rk.load(alone(job) / part)(*texts), abs=1e-4)


def test_a_policy_and_its_best_are_stock_models(alone, two):
    for name in ("tied-cached", "p3o/best"):
        _, info = transformers.AutoModelForCausalLM.from_pretrained(two[0] / name, output_loading_info=True)
        assert not any(info.values())
    assert tiny.largest_difference(alone("p3o") / "best", two[0] / "p3o/best") < 1e-6


@pytest.mark.parametrize("name", RESUMED)
def test_sigterm_saves_and_new_processes_go_on(two, name):
    folder, strategy = two
    assert launchers.strategy_of(folder / f"{name}-resumed") == strategy
    difference = tiny.largest_difference(folder / name, folder / f"{name}-resumed")
    print(f"{strategy}, {name} resumed: {difference:.1e}")
    assert difference < 1e-6
    launchers.assert_same_logs(folder / name, folder / f"{name}-resumed", 1e-5)


def test_one_process_finishes_what_two_began(alone, two, models):
    run = jobs.run(**placed(order(models, "reward"), two[0] / "unfinished"))
    assert tiny.largest_difference(run.output, alone("reward")) < 1e-6


def test_a_process_with_no_rows_does_not_hang(two):
    assert tiny.read_jsonl(two[0] / "one-row/evaluations.jsonl")[0]["accuracy_rows"] == 1


def test_two_nodes_train_together(models, tmp_path):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(11))
    port = launchers.free_port()
    settings = {"model": models.get(), "data": data, "batch_size": 5, "learning_rate": 0.02, "adam_epsilon": 0.1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [launchers.ROOT / "launch/nodes.sh", "train-rm", *flags, "--strategy=fsdp", f"--output={tmp_path}/two"]
    meeting = {"NODES": "2", "PROCESSES": "1", "HEAD": "127.0.0.1", "PORT": str(port), "PET_LOCAL_ADDR": "127.0.0.1"}
    nodes = [launchers.start(command, NODE_RANK=node, **meeting) for node in "01"]
    (first, _), (second, _) = map(launchers.finish, nodes)
    assert ("FSDP2 over 2 processes" in first, second) == (True, "")
    assert tiny.largest_difference(tmp_path / "two", rk.train_rm(output=tmp_path / "one", **settings).output) < 1e-6


def test_score_eval_and_generate_share_rows_and_keep_their_order(models, tmp_path):
    rows = [{"prompt": f"{n}", "chosen": "a " * (3 if n == 0 else 1), "rejected": "b b"} for n in range(5)]

    def orders(folder):
        generating = {"model": models.get(), "group_size": 2, "max_new_tokens": 3, "reward": "length"}
        return [
            {"call": "evaluate", "reward": "length", "data": rows, "output": folder / "eval"},
            {"call": "score", "reward": "tiny:rank", "data": rows, "output": folder / "ranks.jsonl"},
            {"call": "score", "reward": models.classifier(), "data": rows[:1], "output": folder / "lone.jsonl"},
            {"call": "generate", "data": rows, "output": folder / "responses.jsonl", **generating},
        ]

    one = tmp_path / "one"
    two = tmp_path / "two"
    launchers.carry_out(launchers.torchrun(), tmp_path, orders(two))
    results = [getattr(rk, order.pop("call"))(**order) for order in orders(one)]
    assert results[0].score == 0.2
    for name in ("eval/summary.json", "eval/items.jsonl", "lone.jsonl", "responses.jsonl"):
        assert (one / name).read_text() == (two / name).read_text()
    scored = [(row["prompt"], row["chosen_score"]) for row in tiny.read_jsonl(two / "ranks.jsonl")]
    assert scored == [("0", 0), ("1", 0), ("2", 1), ("3", 1), ("4", 1)]


def test_the_command_exits_143_on_sigterm_and_resumes_bit_for_bit(models, tmp_path):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.pairs(11))
    (tmp_path / "rule.py").write_text(
        "import os, signal\ncalls = []\ndef size(sample):\n    calls.append(1)\n"
        "    if len(calls) == int(os.environ.get('STOP_AT', 0)):\n        os.kill(os.getpid(), signal.SIGTERM)\n"
        "    return len(sample.response)\n"
    )
    settings = {"model": models.get(), "data": data, "reward": f"{tmp_path}/rule.py:size", "max_new_tokens": 4}
    settings |= {"batch_size": 4, "max_steps": 6, "learning_rate": 0.01, "kl_target": 1}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [sys.executable, "-m", "rewardkit", "align", "ppo", *flags, f"--output={tmp_path}/halves"]
    assert "saved after step 3" in launchers.finish(launchers.start(command, STOP_AT="20"), status=143)[1]
    launchers.finish(launchers.start(command))
    assert (
        tiny.largest_difference(tmp_path / "halves", rk.align("ppo", output=tmp_path / "whole", **settings).output) == 0
    )


@pytest.mark.parametrize(
    ("environment", "settings", "message"),
    [
        ({"SLURM_STEP_NUM_TASKS": "4"}, {}, "4 processes were started.*not connected"),
        ({"WORLD_SIZE": "2"}, {}, "not connected"),
        ({}, {"strategy": "fsdp"}, "only one process"),
        ({"ACCELERATE_USE_FSDP": "true"}, {"strategy": "zero3"}, "launcher's config says fsdp"),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "1"}, {}, "stage 1 is not supported"),
        ({"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_CONFIG_FILE": "ds.json"}, {}, "is not read"),
        ({"ACCELERATE_MIXED_PRECISION": "fp16"}, {}, "Use bf16"),
        ({}, {"load_in_4bit": True}, "needs `lora_rank`"),
        ({}, {"plan_processes": 2}, "no effect without `dry_run`"),
    ],
)
def test_a_launch_that_would_mislead_is_refused(models, tmp_path, monkeypatch, environment, settings, message):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(rk.InputError, match=message):
        jobs.run("reward", models.get(), tmp_path, **settings)
