"""Lets a test stop any of a job's processes in the middle of writing a chosen file.

A file in the folder TRAPS is named for the file to catch, or `.parquet` for any such. The writer notes
its process id, and waits until the trap is gone. A trap that says `full` makes the write fail as on a full
disk.
"""

import errno
import os
import time
from pathlib import Path

_fsync = os.fsync


def fsync(descriptor):
    name = Path(f"/proc/self/fd/{descriptor}").readlink().name
    target = name[1:].rsplit(".", 2)[0]
    trap = Path(os.environ["TRAPS"], ".parquet" if target.endswith(".parquet") else target)
    if name.endswith(".partial") and trap.is_file():
        if trap.read_text() == "full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        trap.with_name(f"{trap.name}.caught").symlink_to(str(os.getpid()))
        while trap.exists():
            time.sleep(0.05)
    _fsync(descriptor)


os.fsync = fsync
