"""One command at a time writes an output. tests/commands/test_faults.py has the cases with kills and forks."""

import errno
import fcntl

import pytest

import rewardkit as rk

ROWS = [{"prompt": "Q", "response": "A"}]


def test_a_lock_is_held_while_the_command_runs_and_leaves_no_file(tmp_path):
    output = tmp_path / "scored.jsonl"

    def intrude(sample):
        with pytest.raises(rk.InputError, match="another command is writing"):
            rk.score("length", ROWS, output, overwrite=True)
        return 1

    assert rk.score(intrude, ROWS, output).items[0]["score"] == 1
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_that_cannot_lock_gives_a_warning(tmp_path, monkeypatch, capsys, code):
    def refuse(descriptor, operation):
        raise OSError(code, "No locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    rk.score("length", ROWS, output := tmp_path / "scored.jsonl")
    assert "cannot be locked" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [output]
