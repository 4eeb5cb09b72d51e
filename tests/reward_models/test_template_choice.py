"""Whether a reward reads its input through a chat template: as its spec says, or else as it was trained."""

import json
import shutil

import pytest
import tiny

import rewardkit as rk


@pytest.mark.parametrize("kind", ["model", "implicit", "likelihood"])
def test_a_template_file_applies_to_a_model_that_was_trained_without_one(models, tmp_path, kind):
    stock = models.get(task="SequenceClassification", num_labels=1) if kind == "model" else models.get()
    trained = shutil.copytree(stock, tmp_path / "trained")
    manifest = {"format_version": 1, "kind": "bradley-terry" if kind == "model" else "policy", "chat_template": False}
    (trained / "rewardkit.json").write_text(json.dumps(manifest))

    def scores(folder, **options):
        spec = {"type": kind, "model" if kind == "likelihood" else "path": str(folder), **options}
        spec |= {"reference": models.get(num_hidden_layers=1)} if kind == "implicit" else {}
        [score] = rk.load(spec).score([rk.Sample("the cat", " a good dog", "tree")])
        return score.value, score.parts

    as_text = scores(trained)
    assert scores(trained, chat_template_file=tiny.CHAT) == scores(stock) != as_text
    if kind != "likelihood":
        assert scores(trained, chat_template=None) == as_text
        assert scores(stock, chat_template=None) == scores(stock)
