"""The CPU time of a first model from 16 captions and 160 labelled photos, beside an earlier release's.

    python benchmarks/first_run.py SAMPLES OUT EARLIER_CHECKOUT

It counts all processes, from the command to a model that can be used. Each run has one thread and an empty
cache. A run whose time is in OUT already is not repeated.
"""

import argparse
import shutil
import sys
from pathlib import Path
from statistics import median

from timing import duration
from watched import Watched

THIS_CHECKOUT = Path(__file__).resolve().parents[1]


def cpu_seconds(checkout: Path, samples: Path, folder: Path) -> float:
    """It prints the job's lines, each with the time so far."""
    data = [f"--data={samples / 'groceries-16'}", f"--labelled={samples / 'groceries-10'}"]
    command = [sys.executable, "-m", "raycap", "train", *data, f"--out={folder / 'run'}", "--threads=1"]
    environment = {"RAYCAP_HOME": str(folder / "home"), "PYTHONPATH": str(checkout)}
    with Watched(command, environment, checkout) as job:
        for line in job.lines():
            seconds = job.spent().cpu
            print(f"{seconds:5.0f} s  {line}", end="", flush=True)
            if line.startswith("The model is ready"):
                return seconds
    raise SystemExit(f"The run of {checkout} gave no model.")


def recorded(checkout: Path, samples: Path, folder: Path) -> float:
    record = folder / "seconds.txt"
    if not record.exists():
        shutil.rmtree(folder, ignore_errors=True)  # a stopped run would resume, and have a cache
        record.write_text(str(cpu_seconds(checkout, samples, folder)))
    return float(record.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", type=Path, help="The folder that samples.py wrote.")
    parser.add_argument("out", type=Path, help="For the runs and their times.")
    parser.add_argument("earlier", type=Path, help="A checkout of the release to compare with.")
    parser.add_argument("--repeats", type=int, default=3, help="[3]")
    parser.add_argument("--earlier-repeats", type=int, help="Fewer for the earlier release, which is slow.")
    options = parser.parse_args()
    samples, out = options.samples.resolve(), options.out.resolve()

    ours, earlier = [], []
    for repeat in range(options.repeats):
        ours.append(recorded(THIS_CHECKOUT, samples, out / f"present-{repeat}"))
        if repeat < (options.earlier_repeats or options.repeats):
            earlier.append(recorded(options.earlier.resolve(), samples, out / f"earlier-{repeat}"))

    for name, times in (("This checkout", ours), ("The earlier one", earlier)):
        print(f"{name}: {duration(times)}, the median of {', '.join(f'{time:.0f}' for time in times)}")
    print(f"{median(ours) / median(earlier):.2f} of the earlier one's CPU time")


if __name__ == "__main__":
    main()
