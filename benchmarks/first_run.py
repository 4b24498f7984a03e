"""The CPU time of a first run, from its command to a usable model, beside that of another checkout.

    python benchmarks/first_run.py SAMPLES OUT CHECKOUT...

Each run has one thread and an empty cache. A run whose time is in OUT already is not repeated.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil


def cpu_seconds(checkout: Path, samples: Path, folder: Path) -> float:
    """Of all its processes. It prints the job's lines, each with the time so far."""
    data = [f"--data={samples / 'first-captioned'}", f"--labelled={samples / 'first-labelled'}"]
    command = [sys.executable, "-m", "raycap", "train", *data, f"--out={folder / 'run'}", "--threads=1"]
    environment = os.environ | {"RAYCAP_HOME": str(folder / "home"), "PYTHONPATH": str(checkout)}
    spent, finished = dict[int, float](), threading.Event()
    with psutil.Popen(command, cwd=checkout, env=environment, stdout=subprocess.PIPE, text=True) as job:

        def watch() -> None:
            while not finished.wait(0.5):
                for process in (job, *job.children(recursive=True)):
                    with contextlib.suppress(psutil.Error):
                        spent[process.pid] = sum(process.cpu_times()[:2])

        threading.Thread(target=watch, daemon=True).start()
        for line in job.stdout:
            print(f"{(total := sum(list(spent.values()))):5.0f} s  {line}", end="", flush=True)
            if line.startswith("The model is ready"):
                finished.set()
                job.send_signal(signal.SIGINT)
                return total
    raise SystemExit(f"The run of {checkout} gave no model.")


def main(samples: Path, out: Path, *checkouts: Path) -> None:
    times = []
    for checkout in checkouts:
        if not (record := out / checkout.name / "seconds.txt").exists():
            record.write_text(str(cpu_seconds(checkout, samples, record.parent)))
        times.append(float(record.read_text()))
    for checkout, seconds in zip(checkouts, times, strict=True):
        print(f"{checkout}: {seconds:.0f} CPU-seconds, {seconds / times[0]:.2f} of the first")


if __name__ == "__main__":
    main(*(Path(text).resolve() for text in sys.argv[1:]))
