"""The memory that the fused mask and one forward pass add, for 16 responses to a prompt. Linux only.

python benchmarks/fused_memory.py

A tiny model runs FlexAttention's compiled CPU kernel, which has no backward pass. Each length has a process of its own.
"""

import re
import subprocess
import sys
from pathlib import Path

import torch
import transformers

from rewardkit.engine.kernels import fused_attention
from rewardkit.engine.kernels.allocator import return_freed_memory, trim_heap
from rewardkit.engine.models.networks import ForwardMode
from rewardkit.engine.models.policy import Policy
from rewardkit.engine.tokens.packing import Example, grow_tree
from rewardkit.engine.tokens.responses import sequences_of

RESPONSES = 16
PROMPT = 128
LENGTHS = (1024, 2048, 4096)


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def added_by(work):
    """MiB at the peak, on a second call: the first one compiles."""
    work()
    trim_heap()
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    work()
    return resident("VmHWM") - before


def measure(length):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=64, max_position_embeddings=8192, **sizes)
    policy = Policy(transformers.LlamaForCausalLM(config).eval(), "fp32")
    policy.forward_mode = ForwardMode.SHARED
    policy.fused = True
    example = Example([0] * PROMPT, [[1 + response] * length for response in range(RESPONSES)])
    tree = grow_tree(sequences_of([example]))
    return_freed_memory()
    # In place of `Kernel`, whose trial beside unfused attention would only take time here.
    kernel = torch.compile(fused_attention.KERNEL.function, fullgraph=True)
    fused_attention.KERNEL = lambda *arguments, plain: kernel(*arguments)
    with torch.no_grad():
        mask = added_by(lambda: fused_attention.Fused(tree, policy.device).mask(None))
        total = added_by(lambda: policy([example], give="states"))
    print(f"| {RESPONSES} x {length:,} | {mask:.1f} | {total:.1f} |", flush=True)


if __name__ == "__main__" and len(sys.argv) == 1:
    print("| Tokens | The mask, MiB | The mask and a forward pass, MiB |\n|---|---|---|", flush=True)
    for tokens in LENGTHS:
        subprocess.run([sys.executable, __file__, str(tokens)], check=True)
elif __name__ == "__main__":
    measure(int(sys.argv[1]))
