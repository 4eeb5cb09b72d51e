"""The files and named functions of rewardkit that the second step of DPO and of GRPO runs.

python benchmarks/step_trace.py MODEL OUTPUT
"""

import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import rewardkit as rk
from rewardkit.engine.training.loop import Loop

PACKAGE = Path(rk.__file__).parent
ROWS = [{"prompt": f"{n} the cat", "chosen": " good", "rejected": " bad"} for n in range(8)]


def trace(algorithm, model, output, **settings):
    functions = set()
    take_step = Loop.step

    def record(frame, event, _):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(str(PACKAGE)) and not code.co_name.startswith("<"):
            functions.add((Path(code.co_filename).relative_to(PACKAGE), code.co_qualname))

    def traced_step(loop, batch, step):
        sys.setprofile(record if step == 2 else None)
        try:
            return take_step(loop, batch, step)
        finally:
            sys.setprofile(None)

    with patch.object(Loop, "step", traced_step):
        rk.align(algorithm, model=model, data=ROWS, batch_size=4, output=output / algorithm, overwrite=True, **settings)
    files = {file for file, _ in functions}
    folders = Counter(file.parts[0] for file in files)
    print(f"{algorithm}: {len(files)} files, {len(functions)} functions. Files by folder: {dict(folders)}")
    print(" ", *sorted(str(file) for file in files if file.parts[0] in ("alignment", "rollouts")))


if __name__ == "__main__":
    model, output = sys.argv[1:]
    trace("dpo", model, Path(output))
    trace("grpo", model, Path(output), reward=lambda sample: len(sample.response), max_new_tokens=16)
