import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import jobs
import pytest
import tiny
import torch
import transformers
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils import filter_repo_objects

import rewardkit as rk

PROMPT = "a red dog"
RESPONSE = " runs very good"


def stock_score(folder, *texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": PROMPT}, {"role": "assistant", "content": RESPONSE}]
    inputs = (
        tokenizer(*texts, return_tensors="pt") if texts else tokenizer.apply_chat_template(chat, return_tensors="pt")
    )
    [[score]] = transformers.AutoModelForSequenceClassification.from_pretrained(folder)(**inputs).logits.tolist()
    return score


def test_an_adapter_and_its_calibration_become_a_stock_classifier(models, tmp_path):
    run = jobs.run("reward-lora", models.get(), tmp_path / "run")
    [trained] = rk.load(run)([PROMPT], [RESPONSE])
    spec = {"type": "calibrated", "reward": str(run.output / "adapter"), "temperature": 4}
    exported = rk.export(spec, tmp_path / "stock")
    assert stock_score(exported.output) == pytest.approx(trained / 4, abs=1e-5)
    assert rk.load(exported.output).scale == pytest.approx(rk.load(run).scale / 4)
    # Whoever may read a model's config may read its weights.
    modes = {file.stat().st_mode for file in tmp_path.rglob("*.safetensors")}
    assert modes == {(exported.output / "config.json").stat().st_mode}
    assert "merged" in repr(exported) and not list(exported.output.glob("adapter*"))
    with pytest.raises(rk.InputError, match="--overwrite"):
        rk.export(run, exported.output)
    assert stock_score(rk.export(run, exported.output, overwrite=True).output) == pytest.approx(trained, abs=1e-5)
    with pytest.raises(rk.InputError, match="other than an export"):
        rk.export(spec, run.output, overwrite=True)


def test_classes_become_one_output(models, tmp_path):
    path = models.classifier("bert", num_labels=2, id2label={0: "NO", 1: "YES"})
    spec = {"type": "model", "path": path, "weights": {"YES": 1, "NO": -1}}
    folder = rk.export(spec, tmp_path).output
    expected = rk.load(spec)([PROMPT], [RESPONSE])
    assert [stock_score(folder, PROMPT + RESPONSE)] == pytest.approx(expected, abs=1e-5)
    assert rk.load(folder)([PROMPT], [RESPONSE]) == pytest.approx(expected, abs=1e-5)


def test_a_policys_adapter_is_merged(models, tmp_path):
    run = jobs.run("dpo-lora", models.get(), tmp_path / "run")
    folder = rk.export(run.output / "adapter", tmp_path / "stock").output
    assert tiny.largest_difference(folder, run.output) < 1e-6 < tiny.largest_difference(folder, models.get())
    assert torch.is_tensor(transformers.AutoModelForCausalLM.from_pretrained(folder).lm_head.weight)


def test_what_no_stock_classifier_can_do_is_refused(models, tmp_path):
    path = models.classifier()
    for spec, message in [
        ({"type": "calibrated", "reward": path, "length_slope": 0.1}, "--no-length"),
        ({"type": "sum", "members": [path, "length"]}, "rewardkit serve"),
        (rk.load(path) + 1, "rewardkit serve"),
    ]:
        with pytest.raises(rk.InputError, match=message):
            rk.export(spec, tmp_path / "stock")
    assert not list(tmp_path.iterdir())


def files_in(folder):
    return {str(file.relative_to(folder)) for file in Path(folder).rglob("*") if file.is_file()}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder stands for the hub, behind the signatures of its client."""
    api = create_autospec(huggingface_hub.HfApi, instance=True)
    stored = tmp_path / "hub"

    def upload(repo_id, folder_path, ignore_patterns, delete_patterns):
        for name in filter_repo_objects(files_in(stored / repo_id), allow_patterns=delete_patterns):
            (stored / repo_id / name).unlink()
        for name in filter_repo_objects(files_in(folder_path), ignore_patterns=ignore_patterns):
            (stored / repo_id / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(Path(folder_path, name), stored / repo_id / name)

    def download(repo_id, name, revision):
        if not (stored / repo_id / name).exists():
            raise LocalEntryNotFoundError(name)

    api.create_repo.side_effect = lambda name, **_: SimpleNamespace(repo_id=name)
    api.upload_folder.side_effect = upload
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: str(stored / name))
    return api


@pytest.mark.parametrize(
    ("job", "changes"),
    [
        *[
            ("reward", options)
            for options in ({"chat_template": False}, {"kind": "mixture", "heads": 2}, {"members": 2})
        ],
        ("critique", {"data": tiny.critiqued_pairs(20)}),
        ("process", {"data": tiny.labelled_steps(20)}),
        ("dpo-lora", {}),
    ],
)
def test_a_pushed_run_loads_by_its_id_and_none_of_the_data_goes_with_it(models, tmp_path, hub, job, changes):
    settings = {"data": tiny.pairs(20), "eval_data": None, "eval_fraction": 0.2, "max_steps": 1, **changes}
    run = jobs.run(job, models.get(), tmp_path / "run", push_to_hub="team/helpful", **settings)
    hub.create_repo.assert_called_once_with("team/helpful", private=True, exist_ok=True)
    kind = {"type": "implicit" if job == "dpo-lora" else "model"}
    sample = rk.Sample(PROMPT, RESPONSE)
    loaded, local = (rk.load(kind | {"path": path}) for path in ("team/helpful", str(run.output)))
    assert loaded.score([sample]) == local.score([sample]) and loaded.name == "helpful"
    pushed = files_in(folder := tmp_path / "hub/team/helpful")
    not_pushed = {Path(name).name for name in files_in(run.output) - pushed}
    assert "README.md" in pushed
    logs = {"held_out.jsonl", "metrics.jsonl", "evaluations.jsonl"}
    assert not_pushed == {*logs, "report.html", "summary.json", "trained_prompts.json", "rewardkit-run.files"}
    prompts = [row["prompt"].encode() for row in settings["data"]]
    assert not [name for name in pushed for prompt in prompts if prompt in (folder / name).read_bytes()]


def test_an_upload_leaves_nothing_of_an_earlier_model_to_be_read(models, tmp_path, hub):
    (earlier := tmp_path / "hub/team/helpful").mkdir(parents=True)
    (earlier / "special_tokens_map.json").write_text('{"pad_token": "<end>", "eos_token": "<turn>"}')
    (earlier / "added_tokens.json").write_text('{"dog": 999}')
    stock = rk.export(models.classifier(), tmp_path / "stock").output
    private = {"scores.csv", "summary.md", "samples.jsonl.unfinished"}
    for name in private:
        (stock / name).write_text("prompt,response,score")
    rk.export(stock, push_to_hub="team/helpful")
    assert files_in(earlier) == files_in(stock) - private - {"rewardkit-export.files"}


def test_a_refusal_comes_before_training_and_a_failed_upload_loses_nothing(models, tmp_path, hub):
    hub.auth_check.side_effect = PermissionError("403")
    with pytest.raises(rk.InputError, match="hf auth login"):
        jobs.run("reward", models.get(), tmp_path / "run", push_to_hub="team/helpful")
    assert not (tmp_path / "run").exists()
    upload = hub.upload_folder.side_effect
    hub.auth_check.side_effect = None
    hub.upload_folder.side_effect = OSError()
    with pytest.raises(rk.RewardkitError, match=r"rewardkit export .* --push-to-hub team/helpful"):
        jobs.run("reward", models.get(), tmp_path / "run", push_to_hub="team/helpful", max_steps=1)
    hub.upload_folder.side_effect = upload
    rk.export(tmp_path / "run", push_to_hub="team/helpful")
    assert tiny.largest_difference(tmp_path / "hub/team/helpful", tmp_path / "run") == 0
