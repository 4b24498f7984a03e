"""A job is killed while it stores features. Its disk, which is a real one, then fills up while it trains."""

import os
import sys
from types import SimpleNamespace

import pytest

from raycap.files import read_json
from raycap.models.weights import peek_state
from tests import tiny
from tests.jobs.harness import Traps, checkpoint, environment, options
from tests.jobs.hosts import DISK, Host, needs_root

pytestmark = [pytest.mark.ray, pytest.mark.long, needs_root]
HOME = DISK / "small"
OPTIONS = {name: value for name, value in tiny.OPTIONS.items() if name.startswith(("pre", "back", "capt"))}
OPTIONS |= {"xe.steps": 8, "scst.steps": 2, "threads": 1}


def fill(folder):
    filler = folder / "filler"
    with filler.open("wb", buffering=0) as file, pytest.raises(OSError, match="No space left"):
        while True:
            file.write(bytes(1 << 16))
    return filler


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder, seen = tmp_path_factory.mktemp("disk"), SimpleNamespace()
    data = tiny.write_coco(folder / "coco", train=40, val=6)
    with Host(folder, environment(HOME)) as host:
        traps, home = Traps(host.disk), host.disk / HOME.name
        host.env |= traps.environment | {"TRAPS": str(DISK / traps.folder.name)}
        home.mkdir()
        host.run("mount", "-t", "tmpfs", "-o", "size=64m", "small", HOME)

        def start():
            return host.start(sys.executable, "jobs/pretrain.py", f"--data={data}", *options(OPTIONS))

        traps.set(pack := "second.parquet")
        with start() as job:
            traps.caught(job, pack)
        traps.release(pack)
        (half_written,) = home.glob("cache/features/*/.*.partial")
        os.truncate(half_written, 1000)

        traps.set(halfway := checkpoint("xe", 4))
        with start() as job:
            traps.caught(job, halfway)
            filler = fill(home)
            traps.release(halfway)
            seen.full = job.wait(1)
        (run,) = (home / "runs").iterdir()
        seen.checkpoints = {file.name: peek_state(file) for file in run.glob("checkpoints/*")}

        filler.unlink()
        with start() as job:
            seen.freed = job.wait()
        seen.runs = len(list((home / "runs").iterdir()))
        seen.record = read_json(run / "run.json")
    return seen


def test_a_kill_while_storing_features_loses_only_the_pack_that_was_being_written(outcome):
    assert ["features", "30/30"] in [line.split()[:2] for line in outcome.full.splitlines()]  # 16 were kept


def test_a_full_disk_stops_the_job_with_one_line_and_whole_checkpoints(outcome):
    assert "disk is full" in outcome.full.splitlines()[-1]
    assert "Traceback" not in outcome.full and "trying again" not in outcome.full
    assert checkpoint("xe", 4) in outcome.checkpoints and all(outcome.checkpoints.values())


def test_the_same_command_goes_on_once_there_is_room(outcome):
    assert "Resuming: xe at step 4\n" in outcome.freed and "\nfeatures" not in outcome.freed
    assert outcome.runs == 1 and outcome.record["finished"]
