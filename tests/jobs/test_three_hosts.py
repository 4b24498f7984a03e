"""Both papers' jobs on three hosts with an S3 server between them. One host is killed, and one cut off.

The jobs run at once, so that they share the minutes in which Ray waits for a silent host. Ray's timeouts are
its defaults.
"""

import contextlib
import secrets
import shutil
import sys
import time
from types import SimpleNamespace

import pytest

from raycap.data.prepared import write_prepared
from raycap.data.record import DataSet
from raycap.files import read_json
from raycap.models.trained import TrainedModel
from raycap.models.weights import peek_state
from tests import tiny, tiny_ps3
from tests.jobs import harness
from tests.jobs.harness import Traps, checkpoint, trainers_below
from tests.jobs.hosts import DISK, Host, Switch, needs_root

pytestmark = [pytest.mark.ray, pytest.mark.long, needs_root]
HEAD, CUT_OFF, KILLED = "10.0.0.2", "10.0.0.3", "10.0.0.4"
# Ray spreads a job's two workers over the hosts with the most room. The head alone has room for both jobs.
CPUS = {HEAD: 5, CUT_OFF: 12, KILLED: 12}
PS3_STEPS = 40
AT_THE_KILL = {"turbo": checkpoint("damsm", 4), "ps3": checkpoint("ps3", 20)}
AT_THE_CUT = {"turbo": checkpoint("turbo", 4), "ps3": checkpoint("ps3", 30)}
COPY = """import sys
from raycap.files import copy_folder
from raycap.locations import location
copy_folder(*map(location, sys.argv[1:]))"""


def cluster_environment(traps):
    env = harness.environment("s3://raycap/home") | harness.CLOSED | harness.s3_access(Switch.address, 9000)
    env |= {"no_proxy": ",".join(["127.0.0.1", "localhost", Switch.address, *CPUS])}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    env |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "RAY_worker_niceness": "0", "TRAPS": str(traps.folder)}
    # Else Ray would start an idle process for each CPU that a host claims.
    return env | {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}


def write_data(folder):
    """Loose photos, too many for the driver to hash, and a prepared set."""
    tiny.write_coco(folder / "loose", train=252, val=7)
    photos = tiny.scenes(40)
    write_prepared(DataSet("COCO", "scenes", photos), photos, folder / "prepared", max_skipped=0)
    return folder


def start_ray(host, address):
    role = (
        ["--head", "--port=6379", "--disable-usage-stats"] if address == HEAD else [f"--address={HEAD}:6379"]
    )
    sizes = [f"--num-cpus={CPUS[address]}", "--num-gpus=0", f"--object-store-memory={400 << 20}"]
    return host.start("ray", "start", "--block", f"--node-ip-address={address}", *role, *sizes)


def submit_jobs(head):
    tiny_ps3.write_vectors(head.disk / "vectors.txt")
    ps3 = tiny_ps3.OPTIONS | {"captioner.vectors": DISK / "vectors.txt", "hold_out": "star", "actors": 1}
    ps3 |= {"ps3.steps": PS3_STEPS, "ps3.batch_size": 4, "xe.steps": 8, "threads": 1}
    options = {
        "turbo": [*harness.tiny_turbo(), "--data=s3://raycap/data/loose"],
        "ps3": [*harness.options(ps3), "--data=s3://raycap/data/prepared"],
    }
    submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir=.", "--", "python"]
    return {
        name: head.start(
            *submit, f"jobs/{name}.py", *options[name], "--workers=2", f"--out=s3://raycap/runs/{name}"
        )
        for name in options
    }


def keep_logs(head, folder):
    """For whoever looks into a failure, since the head's disk goes with it."""
    with contextlib.suppress(FileNotFoundError):
        shutil.copytree(head.disk / "home/raycap/logs", folder)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosts")
    traps = Traps(folder)
    env = cluster_environment(traps)
    seen = SimpleNamespace(runs=folder / "runs")

    def hold_the_jobs_at(files):
        for name, file in files.items():
            traps.reached(jobs[name], file)

    def let_the_jobs_pass(files):
        for file in files.values():
            traps.release(file)

    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(Switch(folder, env))
        hosts = {address: stack.enter_context(Host(folder, env)) for address in CPUS}
        for address, host in hosts.items():
            switch.connect(host, address)
            (host.disk / address).touch()
        seen.routes = [host.run("ip", "route") for host in hosts.values()]
        seen.disks = [host.run("ls", DISK).split() for host in hosts.values()]

        storage = stack.enter_context(
            switch.start_with_our_disk(sys.executable, harness.S3_SERVER, switch.address, 9000)
        )
        nodes = {}
        for address, host in hosts.items():
            node = nodes[address] = stack.enter_context(start_ray(host, address))
            node.until(lambda node=node: "block forever" in node.output)
        storage.until(lambda: "Running on" in storage.output)
        switch.run(sys.executable, "-c", COPY, write_data(folder / "data"), "s3://raycap/data")

        stack.callback(keep_logs, hosts[HEAD], folder / "logs")
        for file in (*AT_THE_KILL.values(), *AT_THE_CUT.values()):
            traps.set(file)
        jobs = {name: stack.enter_context(job) for name, job in submit_jobs(hosts[HEAD]).items()}

        hold_the_jobs_at(AT_THE_KILL)
        seen.trainers_killed = len(trainers_below(nodes[KILLED]))
        hosts[KILLED].kill()
        let_the_jobs_pass(AT_THE_KILL)

        hold_the_jobs_at(AT_THE_CUT)
        seen.trainers_cut_off = len(trainers_below(nodes[CUT_OFF]))
        switch.cut_off(hosts[CUT_OFF])
        let_the_jobs_pass(AT_THE_CUT)
        time.sleep(60)
        switch.let_through(hosts[CUT_OFF])

        seen.outputs = {name: job.wait() for name, job in jobs.items()}
        switch.start_with_our_disk(sys.executable, "-c", COPY, "s3://raycap/runs", seen.runs).wait()
    return seen


def history(outcome, job, term):
    """The steps at which the job's last stage logged a term, with its values."""
    state = peek_state(outcome.runs / job / f"checkpoints/{job}.safetensors")
    return [(step, values[term]) for step, values in state["history"] if term in values]


def test_the_hosts_have_no_disk_in_common_and_no_route_but_to_each_other(outcome):
    for address, files, routes in zip(CPUS, outcome.disks, outcome.routes, strict=True):
        assert CPUS.keys() & files == {address}
        assert [route.split()[0] for route in routes.splitlines()] == ["10.0.0.0/24"]


def test_both_hosts_that_failed_had_a_worker_of_each_job(outcome):
    assert outcome.trainers_killed == outcome.trainers_cut_off == 2


@pytest.mark.parametrize(("job", "stage"), [("turbo", "damsm"), ("ps3", "ps3")])
def test_a_job_resumes_from_its_checkpoint_and_ends_with_a_model(outcome, job, stage):
    output, run = outcome.outputs[job], outcome.runs / job
    assert "trying again" in output and f"{stage} at step" in output
    assert read_json(run / "run.json")["finished"]
    assert {"baseline", job} <= read_json(run / "metrics.json").keys()
    assert "star" in TrainedModel.load(run / "model").config.words


def test_turbo_has_its_photos_read_by_the_cluster_and_takes_each_step_once(outcome):
    lines = [line.split()[:2] for line in outcome.outputs["turbo"].splitlines()]
    assert ["hash", "259/259"] in lines and ["decode", "259/259"] in lines
    assert [step for step, _ in history(outcome, "turbo", "images_per_second")] == list(range(1, 9))


def test_ps3_has_its_actors_complete_to_the_end(outcome):
    staleness = history(outcome, "ps3", "staleness")
    assert [step for step, _ in staleness] == list(range(1, PS3_STEPS + 1))
    assert staleness[-1][1] > 0  # the trainer's own completions have none
