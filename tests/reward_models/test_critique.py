"""The critique reward model, and `data critique`."""

import csv
import json
import math
import os
import shutil
from statistics import fmean, stdev

import launchers
import pytest
import tiny
import torch
import transformers
from judge_server import between, completion
from safetensors.torch import load_file

import rewardkit as rk
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.networks import ForwardMode
from rewardkit.engine.tokens.packing import Example
from rewardkit.preference.layouts.detection import parse
from rewardkit.reward_models.critique import columns
from rewardkit.reward_models.critique.network import CritiqueNetwork
from rewardkit.reward_models.critique.rendering import CritiqueRenderer

CUE = "<turn>user\nCritique your reply.<end>\n<turn>assistant\n"
PAIR = {"prompt": "Q", "chosen": "good", "rejected": "bad"}
CRITIQUES = {"chosen_critique": "yes", "rejected_critique": "no cat"}


def critiqued(count, seed=0):
    return [row | CRITIQUES for row in tiny.pairs(count, seed)]


def train(model, output, data, **settings):
    return rk.train_rm(kind="critique", model=model, data=data, output=output, **settings)


def samples_of(rows):
    return [rk.Sample(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]


class Stock:
    """A saved run, read with transformers alone."""

    def __init__(self, run):
        folder = os.fspath(run)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.head = load_file(f"{folder}/heads.safetensors")["score.weight"][0]
        self.end = self.tokenizer.convert_tokens_to_ids("<end>")

    def asked(self, response, prompt="Q"):
        return self.tokenizer.encode(f"<turn>user\n{prompt}<end>\n<turn>assistant\n{response}<end>\n{CUE}")

    def read(self, response, critique, prompt="Q"):
        """The reward, and the critique's loss."""
        asked = self.asked(response, prompt)
        told = [*(self.tokenizer.encode(critique) if isinstance(critique, str) else critique), self.end]
        labels = torch.tensor([[-100] * len(asked) + told])
        output = self.model(torch.tensor([asked + told]), labels=labels, output_hidden_states=True)
        return float(output.hidden_states[-1][0, -1] @ self.head), float(output.loss)

    def write(self, response, most, prompt="Q"):
        asked = self.asked(response, prompt)
        ids = self.model.generate(torch.tensor([asked]), max_new_tokens=most, do_sample=False)[0, len(asked) :].tolist()
        return ids[:-1] if ids[-1] in self.model.generation_config.eos_token_id else ids


def softplus(value):
    return math.log1p(math.exp(value))


@pytest.fixture(scope="module")
def learnt(models, tmp_path_factory):
    settings = {"eval_data": critiqued(8, seed=1), "learning_rate": 0.01, "batch_size": 8, "eval_every": 100}
    return train(models.get(), tmp_path_factory.mktemp("learnt"), critiqued(64), max_steps=60, **settings)


def first_step(models, tmp_path, row, **settings):
    """At a learning rate of zero, the saved model is the one that gave the loss."""
    run = train(models.get(), tmp_path, [row], learning_rate=0, **settings)
    return run, run.metrics[0]["loss"], Stock(tmp_path)


def test_the_loss_is_both_critiques_likelihood_and_bradley_terry_after_them(models, tmp_path):
    _, loss, stock = first_step(models, tmp_path, PAIR | CRITIQUES | {"margin": 0.3}, critique_weight=0.7)
    (chosen, first) = stock.read("good", "yes")
    (rejected, second) = stock.read("bad", "no cat")
    assert loss == pytest.approx(0.7 * (first + second) + softplus(rejected - chosen + 0.3), abs=1e-4)


def test_with_no_critiques_it_is_bradley_terry_and_says_so(models, tmp_path):
    run, loss, stock = first_step(models, tmp_path, PAIR)
    rewards = [stock.read(response, "")[0] for response in ("good", "bad")]
    assert loss == pytest.approx(softplus(rewards[1] - rewards[0]), abs=1e-4)
    assert run.data["notes"]["with no critique"]["count"] == 1
    assert any("will score with no critique" in warning for warning in run.warnings)
    scores = rk.load(run).score(samples_of([PAIR]))
    assert [score.value for score in scores] == pytest.approx(rewards, abs=1e-4)
    assert scores[0].critique is None


def test_a_critique_of_one_side_is_learnt_but_cannot_give_the_label_away(models, tmp_path):
    rows = PAIR | {"rejected_critique": "no cat"}
    run, loss, stock = first_step(models, tmp_path, rows)
    gap = stock.read("good", "")[0] - stock.read("bad", "")[0]
    assert loss == pytest.approx(stock.read("bad", "no cat")[1] + softplus(-gap), abs=1e-4)
    assert run.data["notes"]["with a critique of one response only"]["count"] == 1


def test_the_second_stage_scores_its_own_critiques_and_still_learns_the_references(models, tmp_path):
    run, first, stock = first_step(models, tmp_path, PAIR | CRITIQUES, own_critiques=0.5, max_steps=2)
    (chosen, writing) = stock.read("good", "yes")
    (rejected, more) = stock.read("bad", "no cat")
    assert first == pytest.approx(writing + more + softplus(rejected - chosen), abs=1e-4)
    room = rk.load(run).describe()["max_critique_tokens"]
    chosen, rejected = (stock.read(response, stock.write(response, room))[0] for response in ("good", "bad"))
    assert run.metrics[1]["loss"] == pytest.approx(writing + more + softplus(rejected - chosen), abs=1e-4)
    assert abs(run.metrics[1]["loss"] - first) > 0.01


@pytest.mark.parametrize(
    "record",
    [
        {"chosen": "x", "rejected": "y", "chosen_critique": "of x", "rejected_critique": "of y"},
        {"chosen": "x", "rejected": "y", "p_chosen": 0.2, "chosen_critique": "of x", "rejected_critique": "of y"},
        {"response_a": "x", "response_b": "y", "label": "b", "chosen_critique": "of y", "rejected_critique": "of x"},
        {"response_a": "x", "response_b": "y", "label": "b", "critiques": ["of x", "of y"]},
        {"responses": ["x", "y", "z"], "scores": [1, 3, 2], "critiques": '["of x", "of y", "of z"]'},
        {"response": "x", "label": False, "critique": "of x"},
    ],
)
def test_critiques_follow_their_responses(record):
    judged = list(columns.judgements(parse({"prompt": "Q", **record}, {}, {}, "", "")))
    assert judged
    assert [row.meta["critiques"] for row in judged] == [
        [f"of {response}" for response in row.responses] for row in judged
    ]


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_every_forward_mode_gives_the_same_rewards_and_losses(models, family):
    network = CritiqueNetwork(ModelSource(models.get(family)).load("CausalLM")[0], "fp32").requires_grad_(False)
    examples = [Example([5, 6], [[7, 8, 9], [7, 3]], [[False, True, False], [False, False]])]
    examples.append(Example([], [[4, 5]], [[False, True]]))
    outputs = []
    for network.forward_mode in ForwardMode:
        outputs.append(network(examples))
    assert all(torch.allclose(outputs[0], it, atol=1e-5) for it in outputs)
    assert outputs[0][0, 1] == pytest.approx(-network.model(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(0)[8])
    assert outputs[0][1, 1] == 0


def test_it_learns_to_write_and_to_score_and_loads_as_it_was(learnt):
    rows = critiqued(8, seed=1)
    reward = rk.load(learnt)
    stock = Stock(learnt)
    scores = reward.score(samples_of(rows))
    assert [score.critique for score in scores] == ["yes", "no cat"] * 8
    assert learnt.after["accuracy"] == 1
    assert fmean(score.value for score in scores) == pytest.approx(reward.mean, abs=1e-4)
    assert scores[0].value == pytest.approx(stock.read(rows[0]["chosen"], "yes", rows[0]["prompt"])[0], abs=1e-4)
    assert not any(score.truncated for score in scores)
    assert min(score.std for score in scores) == 0
    assert "no cat" in (learnt.output / "report.html").read_text()
    assert {"With no critique", "With reference critiques"} <= {label for label, _ in learnt.findings}


def test_scoring_never_reads_a_reference_critique(learnt):
    rows = tiny.pairs(3, seed=1)
    reward = rk.load(learnt)
    lies = {"chosen_critique": "no cat", "rejected_critique": "yes", "critique": "no cat", "critiques": ["no", "yes"]}
    plain, lied = (
        [(it["chosen_score"], it["rejected_score"]) for it in rk.score(reward, data).items]
        for data in (rows, [row | lies | {"reference": "no cat"} for row in rows])
    )
    assert plain == lied


def test_the_reported_accuracy_is_on_its_own_critiques(models, learnt, tmp_path):
    """Held-out references that lie fool the head, and change nothing else."""
    lying = [row | {"chosen_critique": "no cat", "rejected_critique": "yes"} for row in tiny.pairs(8, seed=1)]
    run = train(learnt.output, tmp_path, critiqued(2), eval_data=lying, learning_rate=0)
    assert run.after["accuracy"] == 1 > run.after["reference_critique/accuracy"]
    assert rk.load(run).mean == pytest.approx(rk.load(learnt).mean, abs=1e-5)


def test_several_samples_give_a_std_and_depend_on_no_neighbour(learnt):
    options = {"samples": 3, "temperature": 3.0}
    reward = rk.load(learnt, **options)
    samples = [*samples_of(tiny.pairs(2)), rk.Sample("the cat " * 9, "good")]
    together = reward.score(samples)
    alone = [reward.score([sample])[0] for sample in samples]
    assert [it.critique for it in together] == [it.critique for it in alone]
    assert [it.value for it in together] == pytest.approx([it.value for it in alone], abs=1e-4)
    assert rk.load(learnt, seed=1, **options).score(samples[:1])[0].critique != alone[0].critique


def test_the_value_and_std_are_those_of_the_sampled_critiques(learnt, monkeypatch):
    reward = rk.load(learnt, samples=4, temperature=3.0)
    stock = Stock(learnt)
    written = []
    generate = reward.generator.generate
    monkeypatch.setattr(reward.generator, "generate", lambda *given: written.extend(generate(*given)) or written)
    [score] = reward.score([rk.Sample("Q", "good")])
    rewards = [stock.read("good", it.ids[:-1] if it.finished else it.ids)[0] for it in written[0]]
    assert (score.value, score.std) == pytest.approx((fmean(rewards), stdev(rewards)), abs=1e-4)
    assert score.std > 0


def test_what_is_truncated_is_counted(models, learnt, tmp_path):
    [score] = rk.load(learnt, max_critique_tokens=1).score(samples_of(tiny.pairs(1))[1:])
    assert score.truncated
    assert score.parts == {"critiques_cut_off": 1}
    assert rk.load(learnt).score([rk.Sample("Q", " cat" * 300)])[0].truncated
    run = train(models.get(), tmp_path, critiqued(3), max_critique_tokens=1, dry_run=True)
    assert run.data["notes"]["with a critique truncated to max_critique_tokens"]["count"] == 3
    assert run.memory["sampling"]["rollout cache"] > 0


def test_the_rendering_keeps_reasoning_and_the_cue_and_invents_no_ending(models):
    forgetful = tiny.CHAT.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")
    source = ModelSource(models.get(template=forgetful))
    renderer = CritiqueRenderer(source, 128, True, room=8)
    decode = source.tokenizer.decode
    assert decode(renderer.encode("Q", ["<think>a</think>b"], {}).responses[0]) == f"<think>a</think>b<end>\n{CUE}"
    cut = renderer.encode("Q", [" cat" * 200], {})
    critique = renderer.critique(" dog" * 20)
    whole = renderer.with_critiques(cut.prompt, [(cut.responses[0], critique, True)])
    assert whole.tokens == 128
    assert decode(whole.responses[0]).endswith(f"{CUE}{' dog' * 8}<end>")
    assert whole.loss_mask[0][-10:] == [False, *[True] * 8, False]
    assert renderer.stop_ids[0] not in renderer.critique("<end>").ids
    plain = CritiqueRenderer(source, 128, False, room=8).encode("the", [" cat"], {})
    assert decode(plain.prompt + plain.responses[0]) == "the cat\n\nCritique:\n"


STEADY = {"batch_size": 3, "max_steps": 4, "own_critiques": 0.5, "learning_rate": 0.02, "adam_epsilon": 0.1}


def test_lora_micro_batches_and_resuming_change_nothing(models, tmp_path):
    def run(name, **changes):
        data = critiqued(3) + tiny.pairs(2, seed=2)
        return train(models.get(), tmp_path / name, data, eval_data=critiqued(2, 1), lora_rank=2, **STEADY, **changes)

    def stop(metrics):
        if metrics["step"] == 4:
            raise KeyboardInterrupt

    whole = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("resumed", save_every=3, callbacks=[stop])
    for other, tolerance in ((run("resumed"), 0), (run("cut", micro_batch_tokens=1, shared_prefix=False), 1e-5)):
        assert tiny.largest_difference(other.output, whole.output) <= tolerance
        assert (Stock(other).head - Stock(whole).head).abs().max() <= tolerance
        launchers.assert_same_logs(other.output, whole.output, 10 * tolerance)
    for reward in (rk.load(whole), rk.load({"type": "critique", "path": whole.output / "adapter"})):
        values = [score.value for score in reward.score(samples_of(critiqued(2, 1)))]
        assert fmean(values) == pytest.approx(reward.mean, abs=1e-4)


def test_binary_feedback_whose_critiques_give_the_label_away_is_refused(models, tmp_path):
    up, down = ({"prompt": "Q", "response": response, "label": response == "good"} for response in ("good", "bad"))
    with pytest.raises(rk.InputError, match="0% of desirable and 100% of undesirable responses"):
        train(models.get(), tmp_path, [up, down | {"critique": "no"}], learning_rate=0)
    balanced = [up, up | {"critique": "yes"}, down, down | {"critique": "no"}]
    run = train(models.get(), tmp_path, balanced, learning_rate=0)
    stock = Stock(run)
    desirable, disliked = (stock.read(response, "")[0] for response in ("good", "bad"))
    (praised, writing_yes) = stock.read("good", "yes")
    (faulted, writing_no) = stock.read("bad", "no")
    scoring = softplus(-desirable) + softplus(-praised) + softplus(disliked) + softplus(faulted)
    assert run.metrics[0]["loss"] == pytest.approx((scoring + writing_yes + writing_no) / 4, abs=1e-4)


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        (PAIR | {"chosen_critique": 3}, {}, "row 1.*`chosen_critique` holds 3"),
        ({"prompt": "Q", "ranked": ["a", "b"], "critiques": ["x"]}, {}, "one text for each"),
        (PAIR, {"critique_weight": 2}, "`critique_weight` has no effect"),
        (PAIR | CRITIQUES, {"max_critique_tokens": 250}, "leaves no room"),
        ({"prompt": "Q", "response": "a", "label": True}, {}, "all binary feedback has the same label"),
    ],
)
def test_bad_input_is_refused(models, tmp_path, row, settings, message):
    with pytest.raises(rk.InputError, match=message):
        train(models.get(), tmp_path, [row], **settings)


def test_only_a_whole_critique_model_loads(models, learnt, tmp_path):
    with pytest.raises(rk.InputError, match="does not write text"):
        train(models.get("bert", "MaskedLM"), tmp_path / "encoder", critiqued(1))
    with pytest.raises(rk.InputError, match="not a critique model"):
        rk.load({"type": "critique", "path": models.get()})
    for options in ({"seed": 1}, {"samples": 2, "temperature": 0}, {"samples": 0, "temperature": 1}):
        with pytest.raises(rk.InputError, match="`temperature`"):
            rk.load(learnt, **options)
    shutil.copytree(learnt, tmp_path / "copy", ignore=shutil.ignore_patterns("heads.*"))
    with pytest.raises(rk.InputError, match="cannot read the score head"):
        rk.load(tmp_path / "copy")


def reviewer(prompt):
    response = between("reply", prompt)
    return {"long": completion("It goes on", "length"), "mute": "<think>hm</think> "}.get(response, f"of {response}")


@pytest.mark.parametrize("options", [{}, {"mode": "pairwise"}, {"criteria": ["Is polite"]}, {"mode": "two-turn"}])
def test_any_judge_writes_the_missing_critiques(serve, tmp_path, options):
    rows = [
        {"prompt": "Q", "chosen": "a", "rejected": "b", "chosen_critique": "mine", "id": 7},
        {"prompt": "Q", "response_a": "c", "response_b": "d", "label": "b"},
        {"prompt": "Q", "responses": ["e", "f", "long"], "scores": [1, 2, 3], "critiques": [None, "mine", None]},
        {"prompt": "Q", "response": "mute", "label": True},
        {"prompt": "Q", "response": "g", "critique": " "},
    ]
    server = serve(reviewer)
    result = rk.critique_data(rows, tmp_path / "out.jsonl", reward=server.spec(rubric="Be kind.", **options))
    assert result.items == [
        rows[0] | {"rejected_critique": "of b"},
        rows[1] | {"chosen_critique": "of d", "rejected_critique": "of c"},
        rows[2] | {"critiques": ["of e", "mine", None]},
        rows[3],
        rows[4] | {"critique": "of g"},
    ]
    assert (result.written, result.kept, result.failed, len(server.prompts)) == (5, 2, 2, 7)
    assert "row 3: the judge's answer was truncated" in repr(result)
    assert all("Be kind." in prompt and "mine" not in prompt for prompt in server.prompts)
    assert ("Is polite" in server.prompts[0]) == ("criteria" in options)


def test_a_template_that_asks_for_a_verdict_is_not_used_for_critiques(serve, tmp_path):
    server = serve("Too short.")
    judge = server.spec(template="Rate {response} as a response to {prompt}. Say only [[N]].")
    rk.critique_data(tiny.pairs(1), tmp_path / "out.jsonl", reward=judge)
    assert ["Write a critique" in it and "Say only" not in it for it in server.prompts] == [True, True]


def test_other_rewards_write_critiques_too(serve, learnt, tmp_path):
    server = serve(reviewer)
    rows = tiny.pairs(1)
    panel = {"type": "panel", "members": [server.spec(mode="pairwise"), str(learnt.output)]}
    [row] = rk.critique_data(rows, tmp_path / "panel.jsonl", reward=panel).items
    assert row["rejected_critique"] == f"of {rows[0]['rejected']}".strip() + "\n\nno cat"
    own = server.spec(template="In French: <reply>\n{response}\n</reply> {format}")
    rk.critique_data(rows, tmp_path / "own.jsonl", reward=own)
    assert server.prompts[-1].startswith("In French")
    with pytest.raises(rk.ScoringError, match="gives no critique"):
        rk.critique_data(rows, tmp_path / "none.jsonl", reward="length")
    assert not (tmp_path / "none.jsonl").exists()
    assert json.loads((tmp_path / "own.jsonl").read_text())["chosen_critique"].startswith("of ")


def test_a_tables_messages_are_still_messages_beside_their_critique(serve, tmp_path):
    turns = [{"role": "system", "content": "S"}, {"role": "user", "content": "Q"}]
    table = tmp_path / "rows.csv"
    with table.open("w", newline="") as stream:
        csv.writer(stream).writerows([["prompt", "response"], [json.dumps(turns), "a"]])
    result = rk.critique_data(table, tmp_path / "out.jsonl", reward=serve(reviewer).spec())
    assert result.items == [{"prompt": turns, "response": "a", "critique": "of a"}]
