"""Each optimiser, against the one that transformers' Trainer makes for a stock model."""

import fine_tuning_jobs
import interruptions
import launchers
import pytest
import tiny
import torch
import transformers

import rewardkit as rk

IDS = torch.tensor([tiny.tokenizer().encode("the good</s>")])
#: Our name, and the Trainer's.
OPTIMS = {"adamw": "adamw_torch", "adamw-8bit": "adamw_bnb_8bit", "adafactor": "adafactor"}
OPTIMS |= {"rmsprop": "rmsprop", "sgd": "sgd"}


@pytest.fixture
def sft(models):
    """Its MLP is large enough to be held in 8 bits."""

    def run(output, **settings):
        usual = {"data": [{"prompt": "the", "response": " good"}], "chat_template": False, "report_samples": 0}
        usual |= {"max_steps": 3, "learning_rate": 0.003, "schedule": "constant", "max_grad_norm": 0}
        return rk.align("sft", model=run.model, output=output, **usual | settings)

    run.model = models.get(intermediate_size=256)
    return run


def trained_by_the_trainers_optimizer(path, folder, **settings):
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    arguments = transformers.TrainingArguments(folder, learning_rate=0.003, use_cpu=True, report_to=[], **settings)
    optimizer = transformers.Trainer(model, arguments).create_optimizer()
    for _ in range(3):
        torch.nn.functional.cross_entropy(model(IDS).logits[0, -3:-1], IDS[0, -2:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict(), optimizer


@pytest.mark.slow
@pytest.mark.parametrize("optim", OPTIMS)
def test_a_resumed_run_takes_the_steps_of_the_trainers_optimiser(sft, tmp_path, optim):
    settings = {"weight_decay": 0.1, **({"adam_beta1": 0.5, "adam_beta2": 0.7} if "adamw" in optim else {})}
    expected, optimizer = trained_by_the_trainers_optimizer(sft.model, tmp_path, optim=OPTIMS[optim], **settings)
    settings["optim"] = optim
    sft(tmp_path / "whole", **settings)
    start = tiny.weights(sft.model)
    for name, weight in tiny.weights(tmp_path / "whole").items():
        assert (weight - expected[name]).norm() < 0.01 * (start[name] - expected[name]).norm(), name

    with pytest.raises(SystemExit):
        sft(tmp_path / "resumed", save_every=1, callbacks=interruptions.after(1, interruptions.die), **settings)
    sft(tmp_path / "resumed", offload_optimizer=True, **settings)
    assert tiny.largest_difference(tmp_path / "whole", tmp_path / "resumed") == 0

    tensors = [value for state in optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    state_bytes = sum(tensor.nbytes for tensor in tensors if tensor.ndim)
    planned = sft(tmp_path / "plan", dry_run=True, **settings).memory["held"].get("policy optimiser", 0)
    largest_layer = sum(weight.numel() for name, weight in start.items() if ".layers.0." in name)
    temporaries = 12 * largest_layer if optim == "adafactor" else 0
    assert planned - temporaries == pytest.approx(state_bytes, rel=0.2)


@pytest.mark.parametrize("optim", ["adamw-8bit", "adafactor"])
def test_state_that_cannot_be_sharded_never_is(sft, tmp_path, optim):
    plan = {"optim": optim, "dry_run": True, "plan_processes": 8, "plan_device": "cuda"}
    with pytest.raises(rk.InputError, match="cannot be sharded by FSDP2"):
        sft(tmp_path, strategy="fsdp", **plan)
    memory = sft(tmp_path, device_memory=1, **plan).memory
    assert memory["choices"]["strategy"] == "ddp"


def test_adams_settings_are_refused_with_another_optimiser(sft, tmp_path):
    with pytest.raises(rk.InputError, match="`adam_beta2` has no effect with `optim` sgd"):
        sft(tmp_path, optim="sgd", adam_beta2=0.9)


@pytest.mark.slow
def test_two_processes_that_are_stopped_and_resumed_end_with_the_weights_of_one(models, tmp_path):
    model = models.get(tie_word_embeddings=True)
    orders = ["fsdp:own-head", "zero2:rmsprop", "zero3:own"]
    launchers.finish(launchers.start([*launchers.torchrun(), fine_tuning_jobs.__file__, model, tmp_path, *orders]))
    for order in orders:
        job = order.partition(":")[2]
        alone = fine_tuning_jobs.run(job, model, tmp_path / job)
        assert tiny.largest_difference(alone.output, tmp_path / order) < 1e-5
        launchers.assert_same_logs(alone.output, tmp_path / order, 1e-5)
