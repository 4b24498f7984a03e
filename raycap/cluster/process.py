"""Fit a worker process to its slot."""

import ctypes
import os
import platform

import torch

from raycap.cluster.plan import Slots

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def take_slot(slots: Slots) -> None:
    torch.set_num_threads(slots.threads)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large tensors; read at the first one
    if platform.libc_ver()[0] == "glibc":
        # By default glibc hands large blocks back to the kernel, and every step faults them in again.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
