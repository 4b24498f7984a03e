"""Two Ray nodes, data and runs on an S3 server, and a real MLflow server."""

import contextlib
import secrets
import shlex
import shutil
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from raycap.files import copy_file, read_json
from raycap.locations import location
from raycap.models.trained import TrainedModel
from tests import tiny, tiny_bases, tiny_ps3
from tests.jobs import harness
from tests.jobs.harness import (
    Process,
    Traps,
    checkpoint,
    free_port,
    listens,
    logged_steps,
    mlflow_runs,
    python,
    trainers_below,
)

pytestmark = [pytest.mark.ray, pytest.mark.long]
HOME = "s3://raycap/home"
ON_EACH_NODE = """import ray
ray.init()
for node in ray.nodes():
    ray.get(ray.remote(lambda: 0).options(label_selector={"ray.io/node-id": node["NodeID"]}).remote())"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder, s3, port, dashboard, tracking = (
        tmp_path_factory.mktemp("cluster"),
        *(free_port() for _ in range(4)),
    )
    aws, traps = harness.s3_access("127.0.0.1", s3), Traps(folder)
    env = harness.environment(HOME) | aws | harness.CLOSED | {"HOME": str(folder), "TRAPS": str(traps.folder)}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "no_proxy": "127.0.0.1,127.0.0.2,127.0.0.3,localhost"}
    env["RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S"] = "0.5"
    env["MLFLOW_TRACKING_URI"], address = f"http://127.0.0.1:{tracking}", f"127.0.0.3:{port}"
    (private := folder / "private").mkdir()
    has_own_mounts = shutil.which("unshare") and not subprocess.run(["unshare", "-m", "true"]).returncode

    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        for name, value in aws.items():
            patch.setenv(name, value)

        def mlflow():
            server = stack.enter_context(
                python(folder, env, "-m", "raycap", "mlflow-server", "--port", tracking)
            )
            server.until(lambda: listens(tracking))
            return server

        def node(*flags, before=()):
            sizes = ["--num-cpus=1", "--num-gpus=0", f"--object-store-memory={400 << 20}"]
            agent = f"--dashboard-agent-listen-port={free_port()}"
            started = stack.enter_context(
                Process(folder, env, *before, "ray", "start", "--block", *sizes, agent, *flags)
            )
            started.until(lambda: "block forever" in started.output)
            return started

        stack.enter_context(python(folder, env, harness.S3_SERVER, "127.0.0.1", s3)).until(
            lambda: listens(s3)
        )
        for file in tiny.write_coco(folder / "coco", train=40, val=7).rglob("*.*"):
            copy_file(file, location(f"s3://raycap/{file.relative_to(folder)}"))
        node(
            "--head",
            f"--port={port}",
            f"--dashboard-port={dashboard}",
            "--disable-usage-stats",
            "--node-ip-address=127.0.0.3",
        )
        hide = [
            "unshare",
            "-m",
            "sh",
            "-c",
            f'mount -t tmpfs none {shlex.quote(str(private))} && exec "$@"',
            "-",
        ]
        # All of 127.0.0.0/8 is loopback, so each node gets an address of its own.
        second = node(
            f"--address={address}", "--node-ip-address=127.0.0.2", before=hide if has_own_mounts else ()
        )

        def submit(*command, data="s3://raycap/coco"):
            door = [
                "ray",
                "job",
                "submit",
                f"--address=http://127.0.0.1:{dashboard}",
                "--working-dir=.",
                "--",
            ]
            return stack.enter_context(Process(folder, env, *door, "python", *command, f"--data={data}"))

        # The nodes share one disk, and each unpacks a job's code into the same folder when it first needs it.
        # The second would do so under a running driver's feet.
        submit("-c", ON_EACH_NODE).wait()

        yield SimpleNamespace(
            folder=folder,
            env=env,
            address=address,
            second=second,
            private=private if has_own_mounts else None,
            mlflow=mlflow,
            server=mlflow(),
            store=env["MLFLOW_TRACKING_URI"],
            submit=submit,
            traps=traps,
        )


def test_a_path_that_a_node_lacks_is_refused_at_the_start(cluster):
    if not cluster.private:
        pytest.skip("needs the right to make a mount namespace")
    env = cluster.env | {"RAY_ADDRESS": cluster.address, "MLFLOW_EXPERIMENT_NAME": "refused"}
    with python(
        cluster.folder, env, "jobs/turbo.py", *harness.tiny_turbo(), "--out", cluster.private / "run"
    ) as job:
        output = job.wait(1)
    assert "private/run: the node 127.0.0.2 lacks this path" in output and "features" not in output


def test_turbo_outlasts_a_time_without_mlflow_whose_data_outlasts_its_disk(cluster):
    job = cluster.submit("jobs/turbo.py", *harness.tiny_turbo(), "--workers=2", "--out=s3://raycap/turbo")
    job.until(lambda: "2 workers" in job.output)
    cluster.server.process.send_signal(signal.SIGTERM)
    cluster.server.wait()
    shutil.rmtree(cluster.folder / "raycap/mlflow-server")
    job.until(lambda: "MLflow does not answer" in job.output)
    cluster.mlflow()
    job.wait()

    client, (record,) = mlflow_runs(cluster.store, "turbo")
    assert record.info.status == "FINISHED" and record.data.params["workers"] == "2"
    assert logged_steps(client, record)["turbo"] == {tuple(range(1, 9)), (2, 4, 6, 8), (0,)}
    assert location(f"{HOME}/mlflow/artifacts").is_dir()
    run = location("s3://raycap/turbo")
    assert len(read_json(run / "captions/turbo.json")) == 7 and (run / "ray.log").exists()
    assert TrainedModel.load(run / "model").pixels(["a red star"], ["0"]).shape == (1, 16, 16, 3)


def test_train_with_a_base_outlasts_a_worker_lost_on_another_node(cluster):
    archive, run = tiny.write_archive(cluster.folder / "archive"), location("s3://raycap/train")
    for file in archive.rglob("*.*"):
        copy_file(file, location(f"s3://raycap/{file.relative_to(cluster.folder)}"))
    own = {"base": tiny_bases.write_base(cluster.folder / "base"), "labelled": "s3://raycap/archive/labelled"}
    own |= {"preset": "smoke", "search.max_words": 14, "xe.steps": 12, "workers": 2, "actors": 1, "out": run}
    own["tagger"] = tiny_bases.write_tagger(cluster.folder / "tagger")
    cluster.traps.set(halfway := checkpoint("xe", 6))
    job = cluster.submit("jobs/train.py", *harness.options(own), data="s3://raycap/archive/captioned")
    cluster.traps.reached(job, halfway)
    (worker,) = trainers_below(cluster.second)
    worker.kill()
    cluster.traps.release(halfway)
    after_the_loss = job.wait().partition("trying again")[2]

    assert "2 workers" in after_the_loss and "Resuming: xe at step" in after_the_loss
    assert {"zero_shot", "baseline", "final"} <= read_json(run / "metrics.json").keys()
    assert TrainedModel.load(run).config.names.keys() == {"shiba inu", "zebra"}
    _, (record,) = mlflow_runs(cluster.store, "train")
    assert record.info.status == "FINISHED" and record.data.params["revision"] != "None"


class Metadata(BaseHTTPRequestHandler):
    """EC2's metadata service, which wants its token back."""

    notice = threading.Event()
    asked = threading.Event()

    def do_PUT(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"token")

    def do_GET(self):
        self.asked.set()
        known = self.headers["X-aws-ec2-metadata-token"] == "token" and self.path.endswith(
            "spot/instance-action"
        )
        self.send_response(200 if known and self.notice.is_set() else 404)
        self.end_headers()


def test_ps3_saves_on_a_spot_notice_and_goes_on_without_the_node(cluster):
    steps, run = 200, location("s3://raycap/ps3")
    own = {"captioner.vectors": tiny_ps3.write_vectors(cluster.folder / "vectors.txt"), "hold_out": "star"}
    own |= {"ps3.steps": steps, "ps3.batch_size": 4, "xe.steps": 8, "workers": 2, "actors": 1, "out": run}
    job = cluster.submit("jobs/ps3.py", *harness.options(tiny_ps3.OPTIONS | own))

    def saved():
        return {file.name for file in (run / "checkpoints").glob("ps3-*")}

    with HTTPServer(("127.0.0.1", 0), Metadata) as metadata:
        threading.Thread(target=metadata.serve_forever, daemon=True).start()
        watch = [
            "watch-spot",
            f"--address={cluster.address}",
            f"--metadata=http://127.0.0.1:{metadata.server_port}",
        ]
        with python(cluster.folder, cluster.env, "-m", "raycap", *watch, "--node=127.0.0.2") as watcher:
            watcher.until(Metadata.asked.is_set)
            job.until(lambda: checkpoint("ps3", steps // 4) in saved())
            # Training stands still until Train has the notice, however fast this machine is.
            (worker,) = trainers_below(cluster.second)
            worker.suspend()
            Metadata.notice.set()
            watcher.wait()
            time.sleep(3)
            worker.resume()
        metadata.shutdown()
    quarters = {checkpoint("ps3", steps * quarter // 4) for quarter in (1, 2, 3)}
    job.until(lambda: saved() - quarters)
    cluster.second.kill_all()
    output = job.wait()

    assert "trying again" in output and "1 worker" in output and "ps3 at step" in output
    client, (record,) = mlflow_runs(cluster.store, "ps3")
    assert record.info.status == "FINISHED"
    assert logged_steps(client, record)["ps3"] == {tuple(range(4, steps + 1, 4)), (50, 100, 150, 200), (0,)}
    assert any(point.value for point in client.get_metric_history(record.info.run_id, "ps3/staleness"))
    assert client.list_artifacts(record.info.run_id, "samples")
    assert "star" in TrainedModel.load(run / "model").config.words
