"""Ways to kill a command at a chosen moment."""

import os
import shutil
from contextlib import contextmanager


def after(step, act):
    """Callbacks that call `act` once training has logged `step`."""
    return [lambda metrics: metrics["step"] == step and act()]


def die():
    raise SystemExit


def names(folder):
    """The paths of everything under `folder`."""
    return sorted(str(file.relative_to(folder)) for file in folder.rglob("*"))


@contextmanager
def copied_at_each_rename(folder, monkeypatch):
    """What a kill would leave of `folder`, before each rename and after it. No handler gets to clear up."""
    copies = []

    def copy():
        copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}")))

    with monkeypatch.context() as patch:
        for move in (os.rename, os.replace):
            patch.setattr(os, move.__name__, lambda *paths, move=move: (copy(), move(*paths))[1])
        yield copies
    copy()
