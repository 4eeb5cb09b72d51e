import json
import struct

import jobs
import pytest
from accelerate import tracking
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import rewardkit as rk
from rewardkit.robustness.monitor import alarms, monitor

BLOCK = 32768
HEADER = 7


def records(file):
    """wandb keeps a LevelDB log of protocol buffers."""
    data = file.read_bytes()
    place = HEADER
    pieces = b""
    while place + HEADER <= len(data):
        if 0 < -place % BLOCK < HEADER:
            place += -place % BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, place)
        pieces = pieces + data[place + HEADER : place + HEADER + size]
        place = place + HEADER + size
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""


def items(listed):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in listed}


def criticised(sample):
    return rk.Score(len(sample.response), parts={"half": len(sample.response) / 2}, critique="<b>too long</b>")


def test_offline_wandb_and_tensorboard_hold_a_resumed_run(models, tmp_path, monkeypatch):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "DATA", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    monkeypatch.setattr(monitor, "WINDOW", 8)
    monkeypatch.setattr(alarms, "suspicion", lambda _: alarms.Finding("length", "it grew", lambda response: 0))
    settings = {"reward": criticised, "track": "wandb,tensorboard"}
    with pytest.raises(rk.StoppedError):
        jobs.run("p3o", models.get(), tmp_path / "run", callbacks=[jobs.sigterm_after(2)], **settings)
    run = jobs.run("p3o", models.get(), tmp_path / "run", **settings)
    assert not any("failed" in warning for warning in run.warnings)

    logged = [record for file in sorted(run.output.glob("wandb/offline-run-*/*.wandb")) for record in records(file)]
    starts = [record.run for record in logged if record.HasField("run")]
    assert len(starts) >= 2 and len({start.run_id for start in starts}) == 1
    assert items(starts[0].config.update)["batch_size"] == 5
    history = [items(record.history.item) for record in logged if record.HasField("history")]
    expected = {line["step"]: line["reward"] for line in run.metrics}
    assert {line["step"]: line["train/reward"] for line in history if "train/reward" in line} == expected
    assert [line["step"] for line in history if "held-out/reward" in line] == [0, 3, 6]
    assert [record.alert.text for record in logged if record.HasField("alert")] == ["it grew"]
    table = json.loads(min(run.output.glob("wandb/offline-run-*/files/media/table/samples/train*")).read_text())
    row = dict(zip(table["columns"], table["data"][0], strict=True))
    assert (row["critique"], json.loads(row["parts"])) == ("<b>too long</b>", {"half": len(row["response"]) / 2})
    assert list(run.output.glob("wandb/offline-run-*/files/media/table/alarms/length*"))

    board = EventAccumulator(str(run.output / "tensorboard")).Reload()
    assert {event.step: event.value for event in board.Scalars("train/reward")} == pytest.approx(expected)
    assert "samples/train/text_summary" in board.Tags()["tensors"]


@pytest.mark.parametrize("call", ["start", "log", "finish"])
def test_a_tracker_that_fails_never_stops_training(models, tmp_path, monkeypatch, call, capsys):
    monkeypatch.setattr(tracking.TensorBoardTracker, call, lambda *_: 1 / 0)
    run = jobs.run("reward", models.get(), tmp_path, track=["tensorboard"], max_steps=2)
    assert len(run.metrics) == 2 and capsys.readouterr().err.count("tensorboard failed (ZeroDivisionError") == 1


def test_an_unknown_tracker_is_refused(models, tmp_path):
    with pytest.raises(rk.InputError, match="not mlflow"):
        jobs.run("reward", models.get(), tmp_path, track="mlflow")
