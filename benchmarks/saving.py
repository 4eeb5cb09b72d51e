"""The peak of host memory that saving a model adds, a shard at a time and all at once. It needs Linux.

python benchmarks/saving.py HuggingFaceTB/SmolLM2-135M-Instruct --shard-mib 64

Each weight is copied as it is read, as it is when it comes from a GPU or from other processes' shards.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import torch

from rewardkit.engine.distributed.placement import Placement
from rewardkit.engine.kernels.allocator import trim_heap
from rewardkit.engine.models import weight_files
from rewardkit.engine.models.export import save_model
from rewardkit.engine.models.loading.language_model import load_language_model
from rewardkit.engine.models.loading.source import ModelSource
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.models.quiet import quiet_transformers
from rewardkit.engine.training.memory import model_shape
from rewardkit.engine.training.memory.requirements import ModelFootprint

MIB = 1 << 20


def status_mib(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def measure(model, shard_bytes, title):
    weight_files.SHARD_BYTES = model_shape.SHARD_BYTES = shard_bytes
    source = ModelSource(model)
    policy = Policy(load_language_model(source), "fp32")
    Placement(torch.device("cpu")).place(policy)
    policy.full_tensor = lambda weight: weight.detach().clone()
    estimate = model_shape.Shape.of(ModelFootprint("policy", source, "CausalLM")).saving_bytes / MIB
    with tempfile.TemporaryDirectory() as folder:
        with quiet_transformers(), redirect_stdout(sys.stderr):
            policy.model.save_pretrained(folder, state_dict={})  # its imports are not part of the figure
        trim_heap()
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = status_mib("VmRSS")
        save_model(policy, Path(folder))
        added = status_mib("VmHWM") - before
        files = len(list(Path(folder).glob("*.safetensors")))
    print(f"{title}: {added:.0f} MiB, estimated {estimate:.0f} MiB, files: {files}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--shard-mib", type=int, default=weight_files.SHARD_BYTES // MIB)
    options = parser.parse_args()
    for title, shard_bytes in (("all at once", 1 << 60), ("a shard at a time", options.shard_mib * MIB)):
        process = multiprocessing.Process(target=measure, args=[options.model, shard_bytes, title])
        process.start()
        process.join()


if __name__ == "__main__":
    main()
