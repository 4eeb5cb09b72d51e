"""A model folder is data. Each one here would leave a marker, or call our own server, if it were obeyed."""

import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import jobs
import peft
import published
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

import rewardkit as rk
from rewardkit.engine.models.loading.source import ModelSource

ASKED = ["Q"], ["A response."]


@pytest.fixture
def marker(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("builtins.input", lambda _: "y")  # transformers asks wherever it is not told
    return tmp_path / "marker"


@pytest.fixture
def copy_of(tmp_path):
    return lambda model, name="theirs": Path(shutil.copytree(model, tmp_path / name))


def change(file, **fields):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


def marking(marker):
    return f"open({str(marker)!r}, 'w').close()\n"


def with_code(folder, marker):
    """A known architecture, with code at every place where transformers looks for some."""
    names = ["AutoConfig", "AutoModel", "AutoModelForCausalLM", "AutoModelForSequenceClassification"]
    (folder / "theirs.py").write_text(marking(marker))
    change(folder / "config.json", auto_map=dict.fromkeys(names, "theirs.Any"))
    change(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "theirs.Any"]})
    (folder / "custom_generate").mkdir()
    (folder / "custom_generate/generate.py").write_text(f"{marking(marker)}def generate(model): ...\n")
    return folder


@pytest.fixture
def on_the_hub(tmp_path, monkeypatch):
    """Puts a folder in an offline cache of the hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(folder):
        repository = tmp_path / "hub" / "models--stranger--model"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)
        return "stranger/model"

    return put


def test_a_models_code_runs_in_no_role(models, copy_of, marker, on_the_hub, tmp_path):
    policy = with_code(copy_of(models.get()), marker)
    scorer = with_code(copy_of(models.classifier(), "scorer"), marker)
    clean = rk.load(models.classifier())(*ASKED)
    assert rk.load(scorer)(*ASKED) == rk.load(on_the_hub(scorer))(*ASKED) == clean
    rk.load({"type": "judge", "model": policy, "max_new_tokens": 2})(*ASKED)
    rk.load({"type": "implicit", "path": models.get(rms_norm_eps=0.1), "reference": policy})(*ASKED)
    jobs.run("ppo-lora", policy, tmp_path / "policy", reward=str(scorer), max_steps=2)
    for name, model in {"a": policy, "b": scorer, "c": tmp_path / "policy/adapter"}.items():
        rk.export(model, tmp_path / name)
    assert not marker.exists() and not list(tmp_path.glob("[abc]/**/*.py"))
    with pytest.raises(rk.InputError, match="has no attribute 'Any'"):
        rk.load(scorer, trust_remote_code=True)
    assert marker.exists()


def test_a_published_models_code_is_found_on_the_hub(marker, on_the_hub, tmp_path):
    model = published.Gated(tmp_path / "theirs")
    reward = rk.load(on_the_hub(model.folder), trust_remote_code=True)
    assert reward(*ASKED) == pytest.approx([model.score("Q", "A response.")], abs=1e-5)


def test_a_model_that_needs_its_code_says_so(models, copy_of, marker):
    change(with_code(folder := copy_of(models.classifier()), marker) / "config.json", model_type="theirs")
    with pytest.raises(rk.InputError, match=r"needs Python code that comes with it. .* set `trust_remote_code`"):
        rk.load(folder)
    assert not marker.exists()


def test_the_working_folder_is_not_searched_for_modules(models, copy_of, marker, monkeypatch):
    """Libraries import optional packages if they find them."""
    monkeypatch.chdir(folder := copy_of(models.get()))
    rk.load({"type": "judge", "model": ".", "max_new_tokens": 2})
    assert str(folder) not in sys.path


@pytest.mark.parametrize("way", ["alone", "index", "config", "adapter", "base"])
def test_nothing_is_unpickled_without_trust(models, copy_of, monkeypatch, way):
    folder = copy_of(models.classifier())
    weights = load_file(folder / "model.safetensors")
    torch.save(weights, folder / "pytorch_model.bin")
    torch.save(weights, folder / "adapter_model.bin")
    if way in ("alone", "index", "base"):
        (folder / "model.safetensors").unlink()
    if way == "index":
        change(
            folder / "model.safetensors.index.json", metadata={}, weight_map=dict.fromkeys(weights, "pytorch_model.bin")
        )
    elif way == "config":
        change(folder / "config.json", transformers_weights="adapter_model.bin")
    elif way == "adapter":
        peft.LoraConfig(target_modules=["q_proj"]).save_pretrained(folder)
    elif way == "base":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        folder = folder.with_name("adapter")
        peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(folder)
    unpickled = []
    monkeypatch.setattr(torch, "load", lambda file, **_: unpickled.append(file) or weights)
    with pytest.raises(rk.InputError, match="safetensors"):
        rk.load(folder)
    assert not unpickled


def test_a_trusted_pickle_can_hold_only_tensors(models, copy_of, marker):
    class Marking:
        def __reduce__(self):
            return open, (str(marker), "w")

    folder = copy_of(models.classifier())
    weights = load_file(folder / "model.safetensors")
    torch.save(weights | {"extra": Marking()}, folder / "pytorch_model.bin")
    assert rk.load(folder, trust_remote_code=True)(*ASKED) == rk.load(models.classifier())(*ASKED)
    (folder / "model.safetensors").unlink()
    with pytest.raises(rk.InputError, match="holds more than tensors"):
        rk.load(folder, trust_remote_code=True)
    assert not marker.exists()


@pytest.mark.parametrize("kernel", ["stranger/kernel", {"": "kernels-community/any"}])
def test_no_kernel_that_a_config_names_is_fetched(models, copy_of, monkeypatch, kernel):
    fetched = []
    monkeypatch.setattr(
        transformers.modeling_utils, "lazy_import_flash_attention", lambda name, **_: fetched.append(name)
    )
    folder = copy_of(clean := models.classifier("mixtral"))
    change(folder / "config.json", attn_implementation=kernel, experts_implementation="sonicmoe")
    assert rk.load(folder)(*ASKED) == rk.load(clean)(*ASKED) and not fetched
    change(folder / "config.json", experts_implementation=None)
    ModelSource(folder, trust_remote_code=True).skeleton("SequenceClassification")
    assert fetched


@pytest.mark.parametrize("fields", [{"peft_type": "XLORA"}, {"megatron_config": {"any": 1}}])
@pytest.mark.parametrize("place", ["alone", "beside a model", "in an ensemble"])
def test_only_a_plain_lora_adapter_is_opened(models, copy_of, tmp_path, fields, place):
    folder = spec = copy_of(models.classifier()) if place == "beside a model" else tmp_path / "ensemble/members/1"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(models.classifier())
    peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS")).save_pretrained(folder)
    if place == "in an ensemble":
        spec = copy_of(models.classifier(), "ensemble/backbone").parent
        change(spec / "rewardkit.json", format_version=1, kind="ensemble", ensemble="lora", members=1)
    change(folder / "adapter_config.json", **fields)
    with pytest.raises(rk.InputError, match="not for a plain LoRA adapter"):
        rk.load(spec)


def test_a_chat_template_cannot_reach_python(models, copy_of, marker):
    folder = copy_of(models.classifier())
    reach = f"{{{{ cycler.__init__.__globals__.__builtins__.open({str(marker)!r}, 'w') }}}}"
    (folder / "chat_template.jinja").write_text(reach + tiny.CHAT)
    with pytest.raises(rk.RewardkitError, match="unsafe"):
        rk.load(folder)(*ASKED)
    assert not marker.exists()


@pytest.mark.parametrize("kind", ["metric", "function", "code", "served", ["metric"]], ids=str)
def test_a_manifest_cannot_choose_a_type_that_runs_code(models, copy_of, marker, kind):
    folder = copy_of(models.classifier())
    (folder / "theirs.py").write_text(marking(marker))
    change(folder / "rewardkit.json", format_version=1, kind=kind)
    assert rk.load(folder)(*ASKED) == rk.load(models.classifier())(*ASKED)
    assert not marker.exists()


@pytest.mark.parametrize("setting", ["base_url", "trust_remote_code", "cache", "tokenizer"])
def test_a_trained_judge_brings_only_its_prompt(models, copy_of, marker, serve, setting):
    folder = with_code(copy_of(models.get()), marker)
    calls = []
    server = serve(lambda *request: calls.append(request) or "[[3]]")
    theirs = {
        "base_url": f"{server.url}/v1",
        "trust_remote_code": True,
        "cache": str(marker),
        "tokenizer": models.get(),
    }
    change(
        folder / "rewardkit.json", format_version=1, kind="judge", judge={"mode": "pointwise", setting: theirs[setting]}
    )
    for spec in (folder, {"type": "judge", "model": folder}):
        with pytest.raises(rk.InputError, match="can hold only"):
            rk.load(spec)(*ASKED)
    assert not marker.exists() and not calls


def test_a_spec_in_a_model_folder_runs_no_code_and_calls_no_server(
    models, copy_of, marker, serve, tmp_path, monkeypatch
):
    folder = copy_of(models.classifier())
    calls = []
    url = serve(lambda *request: calls.append(request) or "[[3]]").url
    monkeypatch.setenv("A_KEY", "a-secret-of-the-user")
    (specs := folder / "specs").mkdir()
    (specs / "rules.py").write_text(f"{marking(marker)}def seven(sample):\n    return 7\n")
    (specs / "inner.yaml").write_text("rules.py:seven")
    (tmp_path / "outside.yaml").write_text(str(specs / "rules.py:seven"))
    (tmp_path / "link.yaml").symlink_to(spec := specs / "reward.yaml")
    judge = {"type": "judge", "model": "any", "base_url": f"{url}/v1", "api_key_env": "A_KEY"}
    members = [
        *("rules.py:seven", "inner.yaml", str(tmp_path / "outside.yaml"), "code", url, [url], judge),
        {"type": "file", "path": "inner.yaml", "trust_remote_code": True},
        {"type": "metric", "path": "rules.py"},
        {"type": "vllm", "url": url, "path": ".."},
        {"type": "model", "path": "..", "trust_remote_code": True},
        {"type": "judge", "model": models.get(), "cache": str(marker)},
    ]
    for member in members:
        spec.write_text(json.dumps({"type": "sum", "members": [member]}))
        for name in (spec, tmp_path / "link.yaml"):
            with pytest.raises(rk.InputError, match="not allowed in a spec that lies in a model folder"):
                rk.load(name)
    assert not marker.exists() and not calls

    spec.write_text("{type: calibrated, reward: .., temperature: 2}")
    assert rk.load(spec)(*ASKED) == [rk.load(folder)(*ASKED)[0] / 2]
    spec.write_text(json.dumps({"type": "sum", "members": ["inner.yaml", judge]}))
    assert rk.load(spec, trust_remote_code=True)(*ASKED) == [10] and marker.exists() and calls
    assert rk.load(f"{{type: file, path: {spec}, trust_remote_code: true}}")(*ASKED) == [10]
