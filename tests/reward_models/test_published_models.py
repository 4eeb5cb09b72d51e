import math
import sys

import jobs
import peft
import published
import pytest
import tiny
import torch
import transformers
from published import WIDTH, Decoder, Gated, OpenRlhf, QwenReward, RewardToken, TwoLayers
from safetensors.torch import save_file

import rewardkit as rk
from rewardkit.engine.models.loading.source import ModelSource

pytestmark = pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")

TEXTS = [("the cat", " runs"), ("a very very red tree sits", " good dog" * 9), ("the cat", " sits\n"), ("a\n", "")]
PROMPTS, RESPONSES = map(list, zip(*TEXTS, strict=True))
NEED_TRUST = [TwoLayers, QwenReward, Gated, RewardToken]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path / "theirs"


def as_authors(model, mean=0.0, std=1.0, tolerance=1e-5):
    return pytest.approx([(model.score(*text) - mean) / std for text in TEXTS], abs=tolerance)


@pytest.mark.parametrize("template", [tiny.CHAT, tiny.ENDS_IN_EOS, tiny.CHAT.replace("<end>", "</s>"), None])
def test_openrlhf_is_read_at_the_eos_that_it_adds(folder, template):
    model = OpenRlhf(folder, template=template)
    assert rk.load(folder)(PROMPTS, RESPONSES) == as_authors(model)


@pytest.mark.parametrize(("head", "config"), [("score", {}), ("mine", {"value_head_prefix": "mine"})])
def test_openrlhf_names_its_head(folder, head, config):
    model = OpenRlhf(folder, head, **config)
    assert rk.load(folder)(PROMPTS, RESPONSES) == as_authors(model)


def test_openrlhf_is_normalised_as_its_config_or_the_spec_says(folder, models):
    model = OpenRlhf(folder, mean=0.5, std=4, normalize_reward=False)
    assert rk.load(folder)(PROMPTS, RESPONSES) == as_authors(model)
    assert rk.load(folder, normalize_reward=True)(PROMPTS, RESPONSES) == as_authors(model, 0.5, 4)
    model.change(normalize_reward=True)
    assert rk.load(folder, normalize_reward=False)(PROMPTS, RESPONSES) == as_authors(model)
    reward = rk.load(folder)
    assert reward(PROMPTS, RESPONSES) == as_authors(model, 0.5, 4)
    [verdict] = reward.compare([(rk.Sample(*TEXTS[0]), rk.Sample(*TEXTS[2]))])
    assert verdict.probability == pytest.approx(1 / (1 + math.exp(model.score(*TEXTS[2]) - model.score(*TEXTS[0]))))
    model.change(std=0)
    with pytest.raises(rk.InputError, match="cannot be normalised"):
        rk.load(folder)
    with pytest.raises(rk.InputError, match="is for OpenRLHF's checkpoints"):
        rk.load(models.classifier(), normalize_reward=True)


@pytest.mark.parametrize("layout", NEED_TRUST)
def test_other_layouts_score_as_their_authors_do_but_only_when_trusted(folder, layout):
    model = layout(folder)
    with pytest.raises(rk.InputError, match="set `trust_remote_code`"):
        rk.load(folder)
    assert not (folder.parent / "modules").exists()
    assert rk.load(model.spec)(PROMPTS, RESPONSES) == as_authors(model)
    values = rk.load(model.spec, precision="bf16")(PROMPTS, RESPONSES)
    assert values == as_authors(model, tolerance=0.1)
    assert values != torch.tensor(values).bfloat16().tolist()


def test_a_reward_token_in_the_template_is_not_doubled(folder):
    model = RewardToken(folder, tiny.CHAT + "{% if not add_generation_prompt %}<pad>{% endif %}")
    assert rk.load(model.spec)(PROMPTS, RESPONSES) == as_authors(model)


@pytest.mark.parametrize("layout", [OpenRlhf, Gated, RewardToken])
def test_a_truncated_response_keeps_the_tokens_that_are_read(folder, layout):
    model = layout(folder)
    fitting = " cat" * 20
    reward = rk.load(model.spec)
    example = reward.renderer.encode("Q", [fitting], {})
    limited = rk.load(model.spec, max_length=len(example.prompt + example.responses[0]))
    [score] = limited.score([rk.Sample("Q", fitting * 3)])
    assert score.truncated
    assert score.value == pytest.approx(model.score("Q", fitting), abs=1e-5)


def test_two_layers_are_not_guessed_from_the_weights_alone(tmp_path):
    """The weights do not say what lies between the layers."""
    with pytest.raises(rk.InputError, match=r"holds the head weights score\.0\.bias"):
        rk.load(TwoLayers(tmp_path / "other", "LlamaForSequenceClassification", num_labels=1).spec)
    model = TwoLayers(tmp_path / "INF-ORM-tiny", "LlamaForSequenceClassification")
    assert rk.load(model.spec)(PROMPTS, RESPONSES) == as_authors(model)


def test_a_loaded_model_scores_as_its_folder_does(folder):
    model = Gated(folder)
    loaded = ModelSource(folder, trust_remote_code=True).skeleton("SequenceClassification")
    loaded.load_state_dict(model.weights, assign=True)
    assert rk.load(loaded, tokenizer=model.tokenizer)(PROMPTS, RESPONSES) == as_authors(model)
    assert "forward" not in vars(loaded.model)


def test_own_code_with_several_outputs_needs_a_choice(folder):
    model = RewardToken(folder)
    expected = as_authors(model, std=-1)
    head = model.weights["v_head.weight"]
    model.add({"v_head.weight": torch.cat([head, -head, head])}).change(outputs=3)
    with pytest.raises(rk.InputError, match="gives 3 numbers for a response"):
        rk.load(model.spec)
    model.change(id2label={0: "helpful", 1: "verbose", 2: "safe"})
    with pytest.raises(rk.InputError, match="has the outputs helpful, verbose, safe"):
        rk.load(model.spec)
    assert rk.load(model.spec, label="verbose")(PROMPTS, RESPONSES) == expected


def test_own_code_takes_no_batch_size(folder):
    with pytest.raises(rk.InputError, match="Remove `micro_batch_tokens`"):
        rk.load(Gated(folder).spec, micro_batch_tokens=64)


def test_code_that_fails_is_named_when_the_reward_loads(folder):
    model = Gated(folder)
    with pytest.raises(rk.InputError, match=r"the code that comes with .* \(ValueError"):
        rk.load(model.spec, chat_template=False)
    (folder / "gated.py").write_text("from transformers import something_removed\n")
    with pytest.raises(rk.InputError, match=r"the code that comes with .* \(ImportError"):
        rk.load(model.spec)


def test_a_classifier_in_its_own_code_gets_its_computed_buffers(folder):
    name = "LegacyForSequenceClassification"
    auto_map = {"AutoConfig": "legacy.LegacyConfig", "AutoModelForSequenceClassification": f"legacy.{name}"}
    scaling = {"type": "linear", "factor": 2.0}
    RewardToken(folder).change(architectures=[name], auto_map=auto_map, pad_token_id=1, rope_scaling=scaling)
    model, _ = ModelSource(folder, trust_remote_code=True).load("SequenceClassification")
    torch.testing.assert_close(model.model.inv_freq, 100 ** -(torch.arange(8) / 8) / 2)


@pytest.mark.parametrize("layout", [OpenRlhf, *NEED_TRUST])
def test_a_missing_or_unused_weight_of_a_published_head_is_an_error(folder, layout):
    model = layout(folder).add({"extra_layer.weight": torch.ones(2)})
    with pytest.raises(rk.InputError, match=r"holds the head weights extra_layer\.weight"):
        rk.load(model.spec)
    del model.weights["extra_layer.weight"], model.weights[lost := next(iter(model.weights))]
    with pytest.raises(rk.InputError, match=f"lacks the weights {lost}"):
        rk.load(model.add({}).spec)


@pytest.mark.parametrize("extra", ["score.bias", "gate.weight", "model.v_head.weight"])
def test_a_stock_classifier_drops_no_head_weight_in_any_role(folder, models, tmp_path, extra):
    shapes = {"score.weight": (1, WIDTH), "lm_head.weight": (9, WIDTH)}
    model = Decoder(folder, "LlamaForSequenceClassification", shapes, pad="<pad>", num_labels=1)
    rk.load(folder)
    model.add({extra: torch.ones(1)})
    for role in (
        lambda: rk.load(folder),
        lambda: rk.train_rm(model=folder, data=tiny.pairs(2), output=tmp_path / "reward"),
        lambda: jobs.run("ppo-lora", models.get(), tmp_path / "policy", critic=str(folder), reward="length"),
    ):
        with pytest.raises(rk.InputError, match=f"holds the head weights {extra}, which"):
            role()


def test_an_adapter_drops_no_head_weight(models, folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models.classifier())
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
    adapted.save_pretrained(folder)
    weights = peft.get_peft_model_state_dict(adapted) | {"base_model.model.score.bias": torch.ones(1)}
    save_file(weights, folder / "adapter_model.safetensors")
    with pytest.raises(rk.InputError, match=r"holds the head weights score\.bias"):
        rk.load(folder)


def test_a_value_head_on_a_language_model_is_named_and_does_not_stop_a_policy(folder, models, tmp_path):
    Decoder(folder, "LlamaForCausalLM", {"v_head.summary.weight": (1, WIDTH)}, tie_word_embeddings=True)
    online = {"model": models.get(), "data": tiny.pairs(2), "reward": "length", "max_new_tokens": 2}
    for role in (
        lambda: rk.load(folder),
        lambda: rk.train_rm(model=folder, data=tiny.pairs(2), output=tmp_path / "a"),
        lambda: rk.train_rm(kind="critique", model=folder, data=tiny.critiqued_pairs(2), output=tmp_path / "b"),
        lambda: rk.train_rm(kind="process", model=folder, data=tiny.labelled_steps(2), output=tmp_path / "c"),
        lambda: rk.align("ppo", critic=str(folder), output=tmp_path / "d", **online),
    ):
        with pytest.raises(rk.InputError, match=r"holds the head weights v_head\.summary\.weight") as caught:
            role()
        assert "not a reward model" not in str(caught.value)
    assert tiny.policy(folder).model.lm_head.weight.shape[1] == WIDTH


def test_a_token_classifier_is_sent_to_its_own_type_and_can_get_a_new_head(models, tmp_path):
    path = models.get(task="TokenClassification")
    with pytest.raises(rk.InputError, match="type: process"):
        rk.load(path)
    run = rk.train_rm(model=path, data=tiny.pairs(2), output=tmp_path / "reward")
    assert tiny.weights(run.output)["score.weight"].shape == (1, WIDTH)


def test_training_from_openrlhf_starts_at_its_head(folder, tmp_path):
    model = OpenRlhf(folder)
    run = rk.train_rm(model=folder, data=tiny.pairs(2), output=tmp_path / "reward", learning_rate=0, lora_rank=2)
    assert torch.equal(tiny.weights(run.output)["score.weight"][0], model.head)
    expected = [float(model.states([0, *model.ids(model.chat(*text))])[-1] @ model.head) for text in TEXTS]
    for saved in (run.output, run.output / "adapter"):
        assert rk.load(saved)(PROMPTS, RESPONSES) == pytest.approx(expected, abs=1e-5)


def test_a_critic_from_openrlhf_starts_at_its_head(folder, models, tmp_path):
    """The same weights as a stock classifier give the same run."""
    OpenRlhf(folder)
    stock = OpenRlhf(tmp_path / "stock", "score").change(architectures=["LlamaForSequenceClassification"], num_labels=1)
    first, second = (
        jobs.run("ppo-lora", models.get(), tmp_path / f"policy-{critic.name}", critic=str(critic), max_steps=1).output
        for critic in (folder, stock.folder)
    )
    assert tiny.largest_difference(first, second) == 0 < tiny.largest_difference(first, models.get())


@pytest.mark.parametrize("layout", [QwenReward, Gated])
def test_what_needs_a_stock_head_is_refused(folder, models, tmp_path, layout):
    model = layout(folder).change(num_labels=1)
    with pytest.raises(rk.InputError, match="cannot be trained"):
        rk.train_rm(model=folder, data=tiny.pairs(2), output=tmp_path / "reward", trust_remote_code=True)
    with pytest.raises(rk.InputError, match=r"be (a|the) critic"):
        jobs.run("ppo-lora", models.get(), tmp_path / "policy", critic=str(folder), reward="length")
    with pytest.raises(rk.InputError, match="no stock classifier can stand for"):
        rk.export(model.spec, tmp_path / "export")


@pytest.mark.parametrize("layout", [OpenRlhf, QwenReward, Gated, RewardToken])
def test_it_serves_as_the_reward_of_commands(folder, models, tmp_path, layout):
    model = layout(folder)
    rows = tiny.pairs(6)
    margins = [model.score(row["prompt"], row["chosen"]) - model.score(row["prompt"], row["rejected"]) for row in rows]
    rk.score(reward=model.spec, data=rows, output=tmp_path / "scored.jsonl")
    assert [row["score"] for row in tiny.read_jsonl(tmp_path / "scored.jsonl")] == pytest.approx(margins, abs=1e-5)
    assert rk.evaluate(model.spec, rows).score == pytest.approx(sum(margin > 0 for margin in margins) / len(rows))
    run = jobs.run("ppo-lora", models.get(), tmp_path / "policy", reward=model.spec, max_steps=2)
    assert tiny.largest_difference(run.output, models.get()) > 0


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("layout", [OpenRlhf, TwoLayers, Gated])
def test_bin_weights_are_read_when_trusted(folder, layout, shards):
    model = layout(folder)
    published.pickle_weights(model, shards)
    with pytest.raises(rk.InputError, match="set `trust_remote_code`"):
        rk.load(folder)
    assert rk.load(model.spec)(PROMPTS, RESPONSES) == as_authors(model)


@pytest.mark.parametrize("is_relative", [True, False])
def test_deberta_reads_past_512_tokens_only_with_relative_positions(folder, is_relative):
    tokenizer = tiny.tokenizer(encoder=True)
    tokenizer.model_max_length = 512
    positions = {"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"]}
    config = transformers.DebertaV2Config(
        **tiny.SIZE,
        **positions,
        position_biased_input=not is_relative,
        vocab_size=len(tokenizer),
        pooler_hidden_size=WIDTH,
        pad_token_id=tokenizer.pad_token_id,
        num_labels=1,
        initializer_range=0.2,
    )
    torch.manual_seed(0)
    model = transformers.DebertaV2ForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    response = " cat" * 520 + " good dog" * 40
    [score] = rk.load(folder).score([rk.Sample("the cat", response)])
    inputs = tokenizer("the cat", response, truncation=not is_relative, return_tensors="pt")
    assert score.truncated != is_relative
    assert score.value == pytest.approx(model(**inputs).logits.item(), abs=1e-5)
