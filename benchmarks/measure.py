"""Run a command, and report its time, the lines it prints and the peak memory of all its processes.

    python benchmarks/measure.py python jobs/turbo.py

Memory is the sum of proportional set sizes, which counts shared pages once. It needs Linux.
"""

import contextlib
import subprocess
import sys
import threading
import time

import psutil


def tree_memory(root: psutil.Process) -> int:
    total = 0
    with contextlib.suppress(psutil.Error):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def main() -> None:
    started, finished, samples = time.monotonic(), threading.Event(), [0]
    child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def watch(root: psutil.Process) -> None:
        while not finished.wait(5):
            samples.append(tree_memory(root))

    threading.Thread(target=watch, args=(psutil.Process(child.pid),), daemon=True).start()
    lines = 0
    for line in child.stdout or ():
        lines += 1
        print(line, end="", flush=True)
    status = child.wait()
    finished.set()
    minutes, gigabytes = (time.monotonic() - started) / 60, max(samples) / 1e9
    print(f"exit {status}; {minutes:.1f} minutes; {gigabytes:.1f} GB at the peak; {lines} lines")
    sys.exit(status)


if __name__ == "__main__":
    main()
