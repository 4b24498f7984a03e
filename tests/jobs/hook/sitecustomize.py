"""Lets a test stop any of a job's processes in the middle of writing a chosen file.

A file in the folder TRAPS is named for the file to catch. The writer notes its process id, and waits until
the trap is gone. The trap `second.parquet` catches a Parquet file whose folder has a whole one already.
"""

import os
import time
from pathlib import Path

_fsync = os.fsync


def fsync(descriptor):
    scratch = Path(f"/proc/self/fd/{descriptor}").readlink()
    target = scratch.name[1:].rsplit(".", 2)[0]
    if target.endswith(".parquet") and any(scratch.parent.glob("*.parquet")):
        target = "second.parquet"
    trap = Path(os.environ["TRAPS"], target)
    if scratch.name.endswith(".partial") and trap.is_file():
        trap.with_name(f"{trap.name}.caught").symlink_to(str(os.getpid()))
        while trap.exists():
            time.sleep(0.05)
    _fsync(descriptor)


os.fsync = fsync
