"""Jobs, clusters and servers as processes of their own, all on loopback."""

import contextlib
import os
import signal
import socket
import sys
import time
from collections import defaultdict
from pathlib import Path

import psutil
from mlflow import MlflowClient

from tests import tiny

ROOT = Path(__file__).parents[2]
S3_SERVER = Path(__file__).with_name("s3_server.py")
CLOSED = {
    "http_proxy": "http://127.0.0.1:9",
    "https_proxy": "http://127.0.0.1:9",
    "no_proxy": "127.0.0.1,localhost",
}


def environment(home):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return os.environ | {
        "RAYCAP_HOME": str(home),
        "OMP_NUM_THREADS": "1",
        "PATH": path,
        "PYTHONUNBUFFERED": "1",
    }


def s3_access(address, port):
    return {
        "AWS_ENDPOINT_URL": f"http://{address}:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
    }


def options(values):
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


def tiny_turbo(steps=8):
    return options(
        tiny.OPTIONS | {f"{stage}.steps": steps for stage in ("xe", "damsm", "gan", "turbo")} | {"threads": 1}
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def listens(port):
    with socket.socket() as link:
        return link.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """Ends with its block, and so do all processes that it started."""

    def __init__(self, folder, env, *command):
        self.log = folder / f"output-{time.monotonic_ns()}.txt"
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                list(map(str, command)), cwd=ROOT, env=env, stdout=log, stderr=log, start_new_session=True
            )
        self.family = {self.process}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_all()

    @property
    def output(self):
        return self.log.read_text()

    def until(self, condition, seconds=600):
        deadline = time.monotonic() + seconds
        while not (value := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.output
            time.sleep(0.1)
        self._note_children()
        return value

    def wait(self, status=0):
        assert self.process.wait(900) == status, self.output
        return self.output

    def kill_all(self):
        self._note_children()
        for process in self.family:
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        self.process.wait()

    def _note_children(self):
        with contextlib.suppress(psutil.Error):
            self.family |= set(self.process.children(recursive=True))


def python(folder, env, *arguments):
    return Process(folder, env, sys.executable, *arguments)


def trainers_below(node):
    """The training workers that a `ray start --block` has."""
    trainers = []
    for process in node.process.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if " ".join(process.cmdline()).startswith("ray::RayTrainWorker"):
                trainers.append(process)
    return trainers


class Traps:
    """See hook/sitecustomize.py for local files, and s3_server.py for uploads."""

    def __init__(self, folder):
        self.folder = folder / "traps"
        self.folder.mkdir()
        self.environment = {"TRAPS": str(self.folder), "PYTHONPATH": str(Path(__file__).with_name("hook"))}

    def set(self, name):
        (self.folder / name).touch()

    def caught(self, job, name):
        """The id of the process that is writing the file."""
        mark = self.folder / f"{name}.caught"
        job.until(mark.is_symlink)
        return int(mark.readlink().name)

    def reached(self, job, name):
        """Wait until the job tries to upload the file."""
        job.until((self.folder / f"{name}.reached").exists, seconds=900)

    def release(self, name):
        (self.folder / name).unlink()


def checkpoint(stage, step):
    return f"{stage}-{step:08d}.safetensors"


def mlflow_runs(uri, job):
    client = MlflowClient(uri)
    return client, client.search_runs([client.get_experiment_by_name(f"raycap-{job}").experiment_id])


def logged_steps(client, record):
    """By stage: the distinct lists of steps at which its terms, and its validation scores, were logged."""
    steps = defaultdict(set)
    for key in record.data.metrics:
        points = sorted(point.step for point in client.get_metric_history(record.info.run_id, key))
        steps[key.partition("/")[0]].add(tuple(points))
    return steps
