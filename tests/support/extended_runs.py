"""A run that is extended, is read and stopped by a callback, and ends at its best step. Launchers start it."""

import sys
from pathlib import Path

import jobs
import tiny
from safetensors.torch import save_file

import rewardkit as rk

#: The better that a model learns the training pairs, the worse it does on these.
CONTRARY = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.pairs(5, seed=1)]


class ReadAndStop(rk.Callback):
    def on_evaluation(self, metrics, state):
        if state.step == 3:
            save_file(state.model.state_dict(), state.output / "seen.safetensors")
            state.stop()


def run(job, model, output, **changes):
    settings = {"schedule": "constant", "eval_data": {"a": CONTRARY[:1], "b": CONTRARY[1:]}, "eval_every": 1, **changes}
    settings |= {"early_stopping": 5, "keep_checkpoints": "all"}
    jobs.run(job, model, output, **settings, max_steps=2)
    return jobs.run(job, model, output, **settings, max_steps=9, callbacks=[ReadAndStop()])


if __name__ == "__main__":
    tiny.economise()
    job, model, folder, *strategies = sys.argv[1:]
    for strategy in strategies:
        run(job, model, Path(folder, strategy), strategy=strategy)
