"""Tiny models in the layouts of published ones. Each test scores as the publisher does, with transformers alone."""

import json

import pytest
import tiny
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers

import rewardkit as rk

QUESTION = "a red tree?"
STEPS = ["Step 1: the cat sits.", "Step 2: a dog\nruns + 3", "Step 3: very good"]


def scored(path, steps=STEPS, prompt=QUESTION, **options):
    reward = rk.load({"type": "process", "path": path, **options})
    _, score = reward.score([rk.Sample("blue", "the dog\n\n" * 5), rk.Sample(prompt, "\n\n".join(steps))])
    assert score.value == min(span.reward for span in score.spans)
    return [span.reward for span in score.spans]


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Its config names code that must not be needed."""
    folder = tmp_path_factory.mktemp("qwen")
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<extra_0>"]})
    trunk = tiny.model("qwen2", tokenizer).model
    head = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
    save_file(torch.nn.ModuleDict({"model": trunk, "score": head}).state_dict(), folder / "model.safetensors")
    remote = {
        "AutoConfig": "configuration_qwen2_rm.Qwen2RMConfig",
        "AutoModel": "modeling_qwen2_rm.Qwen2ForProcessRewardModel",
    }
    config = {**trunk.config.to_dict(), "architectures": ["Qwen2ForProcessRewardModel"], "auto_map": remote}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer.save_pretrained(folder)
    return folder, trunk, head


@pytest.mark.parametrize("system", [None, "the blue cat"])
@torch.no_grad()
def test_qwen_is_read_at_each_step_tag(qwen, system):
    folder, trunk, head = qwen
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [
        {
            "role": "system",
            "content": system or "Please reason step by step, and put your final answer within \\boxed{}.",
        },
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "".join(f"{step}<extra_0>" for step in STEPS)},
    ]
    ids = tokenizer.encode(tokenizer.apply_chat_template(chat, tokenize=False), return_tensors="pt")
    expected = head(trunk(ids)[0]).softmax(-1)[ids == tokenizer.convert_tokens_to_ids("<extra_0>")][:, 1]
    assert scored(folder, prompt=chat[:2] if system else QUESTION) == pytest.approx(expected.tolist(), abs=1e-5)


@pytest.mark.parametrize(("family", "tag"), [("qwen2", None), ("gpt2", "\n\n")])
@torch.no_grad()
def test_trl_is_read_at_each_separator(models, family, tag):
    path = models.get(family, "TokenClassification", num_labels=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    ids = [tokenizer.bos_token_id, *tokenizer.encode(QUESTION, add_special_tokens=False)]
    places = []
    for step in STEPS:
        ids += [id for text in (step, tag or "\n") for id in tokenizer.encode(text, add_special_tokens=False)]
        places.append(len(ids) - 1)
    logits = transformers.AutoModelForTokenClassification.from_pretrained(path)(torch.tensor([ids])).logits[0]
    assert scored(path, step_tag=tag) == pytest.approx(logits[places].softmax(-1)[:, 1].tolist(), abs=1e-5)


@pytest.fixture(scope="module")
def shepherd(tmp_path_factory):
    """Like Mistral's tokenizer, this one opens with BOS and makes a space part of the next token."""
    inner = Tokenizer(models.BPE(unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Split("\n", "isolated")])
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>", "<unk>"], show_progress=False)
    inner.train_from_iterator([" ".join([QUESTION, *STEPS, "ки + - blue"])], trainer)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>")
    model = tiny.model("mistral", tokenizer)
    return saved(tmp_path_factory.mktemp("shepherd"), model, tokenizer), model, tokenizer


@torch.no_grad()
def test_math_shepherd_is_read_at_each_tag(shepherd):
    folder, model, tokenizer = shepherd
    ids = torch.tensor(tokenizer.encode(f"{QUESTION} " + "\n".join(f"{step} ки" for step in STEPS)))
    chances = model(ids[None]).logits[0][:, tokenizer.encode("+ -")[1:]].softmax(-1)[:, 0]
    expected = chances[ids == tokenizer.encode("ки")[-1]]
    assert scored(folder, layout="math-shepherd") == pytest.approx(expected.tolist(), abs=1e-5)
    swapped = scored(folder, layout="math-shepherd", good="-", bad="+")
    assert swapped == pytest.approx((1 - expected).tolist(), abs=1e-5)


@torch.no_grad()
def test_rlhflow_is_read_after_each_turn(models):
    """Its publisher runs the model once for each step."""
    path = models.get(template=tiny.ENDS_IN_EOS)
    chat = []
    expected = []
    tokenizer = transformers.AutoTokenizer.from_pretrained(path)
    model = transformers.AutoModelForCausalLM.from_pretrained(path)
    for said in [f"{QUESTION} {STEPS[0]}", *STEPS[1:]]:
        chat += [{"role": "user", "content": said}, {"role": "assistant", "content": "+"}]
        logits = model(**tokenizer.apply_chat_template(chat, return_tensors="pt", return_dict=True)).logits[0, -3]
        expected.append(float(logits[[tokenizer.encode(sign)[-1] for sign in "+-"]].softmax(-1)[0]))
    assert scored(path, layout="rlhflow") == pytest.approx(expected, abs=1e-5)


def test_a_step_that_spells_out_the_tag_is_still_one_step(qwen, shepherd):
    steps = ["the cat <extra_0> ки\nsits", "a dog"]
    assert len(scored(qwen[0], steps)) == len(scored(shepherd[0], steps, layout="math-shepherd")) == 2


def test_a_layout_that_does_not_fit_is_refused(models, qwen):
    for path, options, said in [
        (models.get(), {}, "`layout`"),
        (models.get(), {"layout": "trl"}, "`layout`"),
        (models.classifier(), {"layout": "rlhflow"}, "`layout`"),
        (models.get(template=None), {"layout": "rlhflow"}, "no chat template"),
        (models.get(), {"layout": "rlhflow", "good": "correct"}, "single tokens"),
        (models.get(), {"layout": "rlhflow", "step_tag": "x"}, "no effect"),
        (models.get("llama", "TokenClassification", num_labels=3), {}, "3 labels"),
        (qwen[0], {"step_tag": "<extra_1>"}, "not one token"),
        (qwen[0], {"aggregate": "final"}, "no final verdict"),
    ]:
        with pytest.raises(rk.InputError, match=said):
            rk.load({"type": "process", "path": path, **options})
