"""When freed memory goes back to the system. On a CPU, glibc's usual choices cost a quarter of a step."""

import ctypes
import gc
import os
import platform
from functools import cache

import torch

_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_ARENA_MAX = -8
_MIB = 1 << 20


@cache
def _glibc() -> ctypes.CDLL | None:
    """None if the C library is another, or if the user has tuned its allocator."""
    is_tuned = any(name.startswith("MALLOC_") for name in os.environ)
    is_tuned |= "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not is_tuned else None


def _set(options: dict[int, int]) -> None:
    if library := _glibc():
        for option, value in options.items():
            library.mallopt(option, value)


def keep_freed_memory() -> None:
    """Keep freed blocks in the process's heap. Otherwise each large tensor is mapped anew, and its pages fault."""
    # oneDNN keeps a kernel for each shape of a bf16 product. A thousand of those would pin half a gigabyte.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "256")
    _set({_MMAP_THRESHOLD: 32 * _MIB, _TRIM_THRESHOLD: -1, _ARENA_MAX: 1})
    # Whole chunks of logits stay mapped: the hole that one leaves in the heap is often just too small for the next.
    _set({_MMAP_THRESHOLD: 120 * _MIB})  # an old glibc refuses more than 32


def return_freed_memory() -> None:
    """Unmap freed blocks at once. Left between live ones, they would undo what activation checkpointing saves."""
    _set({_MMAP_THRESHOLD: _MIB // 4})


def trim_heap() -> None:
    if library := _glibc():
        library.malloc_trim(0)


def host_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def free_device() -> None:
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
    else:
        trim_heap()
