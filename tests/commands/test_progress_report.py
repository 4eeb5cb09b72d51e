"""report.html while a run trains."""

import pytest
import tiny

import rewardkit as rk
from rewardkit.commands.train import run_report
from rewardkit.reports.rollouts import sample as rollout_sample

PAIRS = tiny.pairs(20)


@pytest.fixture
def train(models, tmp_path):
    """Runs DPO for six steps. Gives the page as it stood after each."""

    def run(stop_at=None, **settings):
        pages = {}

        def look(metrics):
            report = tmp_path / "report.html"
            pages[metrics["step"]] = report.read_text() if report.exists() else ""
            if metrics["step"] == stop_at:
                raise KeyboardInterrupt

        usual = {"data": PAIRS[:16], "eval_data": PAIRS[16:], "eval_every": 2, "max_steps": 6, "report_samples": 0}
        rk.align("dpo", model=models.get(), output=tmp_path, batch_size=2, callbacks=[look], **usual | settings)
        return pages

    return run


def test_the_page_follows_each_evaluation_and_ends_as_the_final_report(train, tmp_path):
    pages = train()
    assert "step 0 of 6" in pages[1] and "step 2 of 6" in pages[3] and "step 4 of 6" in pages[5]
    assert "Held-out accuracy" in pages[3] and "What the metrics mean" in pages[3]
    assert "in progress" not in (tmp_path / "report.html").read_text().lower()
    assert not (tmp_path / ".set-aside").exists()


def test_with_nothing_held_out_it_follows_the_same_schedule(train):
    assert "step 10 of 12" in train(eval_data=None, eval_every=None, max_steps=12)[11]


def test_a_stopped_run_stays_unfinished_and_its_page_goes_back_to_the_checkpoint(train, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        train(stop_at=5, save_every=2, eval_every=1)
    assert "(in progress)" in (tmp_path / "report.html").read_text()
    assert not any((tmp_path / name).exists() for name in ("summary.json", "rewardkit.json", "README.md"))
    with pytest.raises(rk.InputError, match="unfinished"):
        rk.load(tmp_path)
    assert list(train(save_every=2, eval_every=1)) == [5, 6]
    assert not (tmp_path / ".set-aside").exists()


def test_a_page_that_cannot_be_written_costs_one_warning(train, tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(run_report.ProgressReport, "_page", full_disk)
    assert list(train()) == [1, 2, 3, 4, 5, 6]
    assert (tmp_path / "report.html").read_text().count("could not be refreshed") == 1


def test_refreshes_stop_once_they_have_used_their_time(train, monkeypatch):
    monkeypatch.setattr(run_report, "FREE_SECONDS", 0)
    monkeypatch.setattr(run_report, "TIME_FRACTION", 0)
    assert "step 0 of 6" in train()[5]


def test_a_growing_log_is_scanned_once(tmp_path, monkeypatch):
    scanned = []
    read_key = rollout_sample._step_and_split
    monkeypatch.setattr(rollout_sample, "_step_and_split", lambda text: scanned.append(text) or read_key(text))
    lines = [{"step": 1 + n // 4, "split": "train", "prompt": "Q", "response": str(n), "reward": 1} for n in range(40)]
    log = rollout_sample.RolloutLog(tmp_path / "rollouts.jsonl")
    for count in (8, 18, 40):
        tiny.write_jsonl(log.path, lines[:count])
        sample = log.sample({}, steps_per_split=3)
    assert len(scanned) == sample.total == 40
    assert [(group["step"], len(group["rollouts"])) for group in sample.groups] == [(1, 4), (5, 4), (10, 4)]
