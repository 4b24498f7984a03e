"""Time each way of using a model on a small and a larger input, beside a plain `raycap caption`.

python benchmarks/commands.py RUN PHOTOS

PHOTOS is a folder with a captions.csv, as samples.py writes it. Times are the CPU time of one thread.
"""

import argparse
import base64
import csv
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from statistics import median

import psutil
import requests
from starting import RAYCAP
from timing import cpu_seconds, duration, ratio

from raycap.evaluation.table import as_markdown
from raycap.runs.serving import as_mlflow_model

_PLAIN = "caption"
_SERVING = "serving"
_IN_PYTHON = "import sys, raycap; raycap.load(sys.argv[1]).caption(sys.argv[2:])"
_ENVIRONMENT = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

Command = Callable[[Path, list[str]], list[object]]
"""From the run and the photos' names. It runs in a folder that has `photos/`, with two tables in it."""
COMMANDS: dict[str, Command] = {
    _PLAIN: lambda run, names: [*RAYCAP, "caption", run, "photos", "--out=out.csv"],
    "confidence": lambda run, names: [*RAYCAP, "caption", run, "photos", "--out=out.csv", "--confidence"],
    "sidecars": lambda run, names: [*RAYCAP, "caption", run, "photos", "--sidecars=xmp"],
    "fill": lambda run, names: [*RAYCAP, "caption", run, "photos/catalogue.csv", "--fill=text"],
    "evaluate": lambda run, names: [*RAYCAP, "evaluate", run, "photos/captions.csv", "--out=scores"],
    "choose": lambda run, names: [*RAYCAP, "choose", "photos", "--count=4", "--out=out.html"],
    "drafts": lambda run, names: [*COMMANDS["choose"](run, names), f"--model={run}"],
    "python": lambda run, names: [sys.executable, "-c", _IN_PYTHON, run, *(f"photos/{n}" for n in names)],
}


def time_command(command: list[object], source: Path, references: dict[str, list[str]]) -> float:
    """On a copy of the photos, and with an empty cache."""
    with tempfile.TemporaryDirectory() as scratch:
        (photos := Path(scratch, "photos")).mkdir()
        for name in references:
            shutil.copyfile(source / name, photos / name)
        captions = [(name, text) for name, texts in references.items() for text in texts]
        _write_table(photos / "captions.csv", [("image", "caption"), *captions])
        _write_table(photos / "catalogue.csv", [("image", "text"), *((name, "") for name in references)])

        environment = _ENVIRONMENT | {"RAYCAP_HOME": f"{scratch}/home"}
        run = partial(subprocess.run, cwd=scratch, env=environment, stdout=subprocess.DEVNULL, check=True)
        return cpu_seconds(partial(run, list(map(str, command))))


def _write_table(path: Path, rows: list[tuple[str, str]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


@contextmanager
def mlflow_server(run: Path) -> Iterator[Callable[[list[Path]], float]]:
    """Gives a function that sends photos in one request, and returns the time that the server spent."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def processes() -> list[psutil.Process]:
        return [server, *server.children(recursive=True)]

    def spent() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes())

    def ask(files: list[Path]) -> float:
        records = [{"image": base64.b64encode(file.read_bytes()).decode()} for file in files]
        before = spent()
        url = f"http://127.0.0.1:{port}/invocations"
        requests.post(url, json={"dataframe_records": records}, timeout=600).raise_for_status()
        return spent() - before

    with as_mlflow_model(run / "model") as folder:
        serve = [
            "mlflow",
            "models",
            "serve",
            "--env-manager=local",
            f"--model-uri={folder}",
            f"--port={port}",
        ]
        # MLflow looks for uvicorn on the PATH, which lacks it if this environment is not activated.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        environment = _ENVIRONMENT | {"PATH": path}
        server = psutil.Popen([sys.executable, "-m", *serve], env=environment, stdout=subprocess.DEVNULL)
        try:
            while not _answers(port):
                if server.poll() is not None:
                    raise SystemExit("MLflow's server did not start.")
                time.sleep(1)
            yield ask
        finally:
            for process in processes():
                with suppress(psutil.NoSuchProcess):
                    process.terminate()


def _answers(port: int) -> bool:
    with suppress(requests.RequestException):
        return requests.get(f"http://127.0.0.1:{port}/ping", timeout=5).ok
    return False


def main() -> None:
    choices = [*COMMANDS, _SERVING]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    parser.add_argument("--sizes", nargs=2, type=int, default=[2, 16], help="Numbers of photos. [2 16]")
    parser.add_argument("--repeats", type=int, default=3, help="Rounds. [3]")
    options = parser.parse_args()
    run, (small, large) = options.run.resolve(), options.sizes

    references = defaultdict(list)
    with (options.photos / "captions.csv").open() as table:
        for row in csv.DictReader(table):
            references[row["image"]].append(row["caption"])

    times = {work: {small: [], large: []} for work in [_PLAIN, *options.only]}
    with mlflow_server(run) if _SERVING in times else nullcontext() as ask:
        if ask:
            ask([options.photos / next(iter(references))])  # what a server does once
        for _ in range(options.repeats):
            for work, by_size in times.items():
                for size, of_this_size in by_size.items():
                    names = list(references)[-size:]
                    if work == _SERVING:
                        seconds = ask([options.photos / name for name in names])
                    else:
                        chosen = {name: references[name] for name in names}
                        seconds = time_command(COMMANDS[work](run, names), options.photos, chosen)
                    of_this_size.append(seconds)
                    print(f"{work}, {size} photos: {seconds:.2f} s", flush=True)

    rows = [["Work", f"{small} photos", "Of `caption`", f"{large} photos", "Of `caption`", "A further photo"]]
    for work, by_size in times.items():
        cells = [work]
        for size, of_this_size in by_size.items():
            cells += [duration(of_this_size), ratio(of_this_size, times[_PLAIN][size])]
        further = (median(by_size[large]) - median(by_size[small])) / (large - small)
        rows.append([*cells, duration([further])])
    print("\n" + as_markdown(rows))


if __name__ == "__main__":
    main()
