"""Time raycap on SmolVLM-256M beside its peers. docs/performance.md describes each line.

python benchmarks/peers.py SAMPLES --old-transformers FOLDER
"""

import argparse
import os
import tempfile
from pathlib import Path

import peer_decoding
import peer_jobs
import torch
from timing import Line

from raycap.cluster.slots import Slots, take_slot
from raycap.evaluation.table import as_markdown
from raycap.models.precision import has_fast_bfloat16

BENCHMARKS = {
    "tune": peer_jobs.fine_tuning,
    "start": peer_jobs.first_step,
    "llama": peer_decoding.llama_cpp,
    "phrases": peer_decoding.required_phrases,
    "tags": peer_decoding.tags_and_names,
    "workers": peer_decoding.two_workers,
    "memory": peer_jobs.ten_times_the_photos,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("samples", type=Path, help="The folder that samples.py wrote.")
    parser.add_argument(
        "--old-transformers", type=Path, help="A folder with transformers 4.56, for `phrases`."
    )
    parser.add_argument(
        "--llama-cli", default="llama-mtmd-cli", help="For `llama`, which also reads LLAMA_CPP."
    )
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--peer-updates", type=int, help="Stop TRL after so many, and scale its time up.")
    parser.add_argument("--repeats", type=int, default=3, help="Of each timing that is no job. [3]")
    parser.add_argument("--keep", type=Path, help="Keep the fine-tuned model here, for next time.")
    options = parser.parse_args()
    if "phrases" in options.only and not options.old_transformers:
        parser.error("give --old-transformers, or leave `phrases` out with --only")

    threads, lines = len(os.sched_getaffinity(0)), []
    take_slot(Slots(1, threads, 0, threads))  # as a worker does, for the peers too
    with tempfile.TemporaryDirectory() as scratch:
        bench = peer_jobs.Bench(options, (options.keep or Path(scratch)).resolve(), Path(scratch))
        for name in options.only:
            for line in BENCHMARKS[name](bench):
                print("; ".join(filter(None, line)), flush=True)
                lines.append(line)
    hardware = torch.cuda.get_device_name() if bench.device.type == "cuda" else f"{threads} CPU threads"
    precision = "bfloat16" if has_fast_bfloat16(bench.device.type) else "float32"
    print(f"\n{hardware}, {precision}, PyTorch {torch.__version__}\n")
    print(as_markdown([Line("Work", "raycap", "Peer", "Ratio (range)", "Note"), *lines]))


if __name__ == "__main__":
    main()
