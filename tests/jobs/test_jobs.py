"""Whole jobs, as a user starts them: real Ray, real MLflow and pre-trained backbones."""

import contextlib
import ipaddress
import json
import re
import sys
import time
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from mlflow import MlflowClient, pyfunc
from safetensors.torch import load_file

from raycap.cli import main
from raycap.files import read_json
from tests import tiny
from tests.jobs.harness import ROOT, environment

pytestmark = pytest.mark.ray


def run(home, *arguments):
    """The job's exit status and output, and every address that its processes had a socket on."""
    addresses, log = set(), home.with_name("output.txt")
    with log.open("w") as output:
        job = psutil.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=environment(home), stdout=output, stderr=output
        )
        deadline = time.monotonic() + 900
        while job.poll() is None:
            if time.monotonic() > deadline:
                job.kill()
            with contextlib.suppress(psutil.Error):
                for process in job.children(recursive=True):
                    for link in process.net_connections("tcp"):
                        addresses |= {(end.ip, process.name()) for end in (link.laddr, link.raddr) if end}
            time.sleep(2)
    return SimpleNamespace(status=job.returncode, output=log.read_text(), addresses=addresses)


@pytest.fixture(scope="module")
def turbo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job") / "it's café"
    data = tiny.write_coco(folder / "coco", train=60, val=7)
    (data / "train2017/0.jpg").write_bytes(b"")
    (data / "train2017/1.jpg").unlink()
    arguments = [
        "jobs/turbo.py",
        "--preset",
        "smoke",
        "--data",
        data,
        "--gamma",
        "0.5",
        "--out",
        folder / "run",
    ]
    job = run(folder / "home", *arguments)
    assert job.status == 0, job.output
    return SimpleNamespace(**vars(job), run=folder / "run", home=folder / "home", data=data)


def test_the_job_prints_little_and_ends_with_what_to_do_next(turbo):
    lines = turbo.output.splitlines()
    assert len(lines) < 60 and "preset smoke" in lines[0] and "pid=" not in turbo.output
    assert "Skipped 1, no such file: 1" in lines and re.search(r"\nSkipped 1, .*: 0\n", turbo.output)
    assert {entry["id"] for entry in read_json(turbo.run / "skipped.json")} == {"0", "1"}
    assert lines[-2] == f"Model:  {turbo.run / 'model'}" and "ui --backend-store-uri" in lines[-1]
    assert "pid=" in (turbo.run / "ray.log").read_text()


def test_local_ray_stays_on_loopback(turbo):
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    assert turbo.addresses
    assert {entry for entry in turbo.addresses if not is_loopback(entry[0])} == set()


def test_the_stored_model_gives_the_stored_scores(turbo, tmp_path, capsys):
    metrics = read_json(turbo.run / "metrics.json")
    assert list(metrics) == ["look_up", "baseline", "turbo"]
    assert len(read_json(turbo.run / "captions/turbo.json")) == 7
    main(
        ["caption", str(turbo.run / "model"), str(turbo.data / "val2017"), "--out", str(tmp_path / "r.json")]
    )
    capsys.readouterr()
    main(
        [
            "score",
            str(tmp_path / "r.json"),
            str(turbo.data / "annotations/captions_val2017.json"),
            "--json",
            "--no-java",
        ]
    )
    assert json.loads(capsys.readouterr().out)["CIDEr"] == pytest.approx(metrics["turbo"]["CIDEr"])
    assert metrics["turbo"]["CIDEr"] > 0


def test_mlflow_has_settings_versions_terms_scores_and_pictures(turbo):
    client = MlflowClient(f"sqlite:///{turbo.home}/mlflow.db")
    experiment = client.get_experiment_by_name("raycap-turbo").experiment_id
    (record,) = client.search_runs([experiment], "attributes.run_name = 'run'")
    assert record.info.status == "FINISHED" and record.data.params["gamma"] == "0.5"
    assert {"raycap.source", "data.version"} <= record.data.tags.keys()
    assert record.data.metrics["turbo/CIDEr"] == read_json(turbo.run / "metrics.json")["turbo"]["CIDEr"]
    for term in ("left/alpha", "right/reward", "left/discriminator", "right/damsm", "images_per_second"):
        assert [point.step for point in client.get_metric_history(record.info.run_id, f"turbo/{term}")] == [
            1,
            2,
            3,
        ]
    assert any("turbo" in file.path for file in client.list_artifacts(record.info.run_id, "images"))


def test_the_job_leaves_a_report_and_a_model_that_mlflow_loads(turbo):
    (first, *_) = read_json(turbo.run / "captions/turbo.json")
    page = (turbo.run / "report.html").read_text()
    assert page.count('alt="The drawing') == 6 and 'alt="val_CIDEr by step"' in page
    client = MlflowClient(f"sqlite:///{turbo.home}/mlflow.db")
    experiment = client.get_experiment_by_name("raycap-turbo").experiment_id
    (record,) = client.search_runs([experiment], "attributes.run_name = 'run'")
    model = pyfunc.load_model(f"{record.info.artifact_uri}/model")
    photo = (turbo.data / f"val2017/{first['image_id']}.jpg").read_bytes()
    assert model.predict(pd.DataFrame({"image": [photo]}))["caption"][0] == first["caption"]


def test_a_later_run_reuses_stages_and_a_diverging_one_keeps_them(turbo, tmp_path):
    rate = ["--turbo.learning-rate", "1000", "--turbo.weight-decay", "1", "--turbo.steps", "30"]
    job = run(
        turbo.home, "jobs/turbo.py", "--config", turbo.run / "config.yaml", *rate, "--out", tmp_path / "run"
    )
    assert job.status == 1 and "From the cache: xe, damsm, gan\n" in job.output
    assert "Stage baseline diverged" in job.output.splitlines()[-1] and "Traceback" not in job.output
    for name in ("xe", "damsm", "gan"):
        file = f"checkpoints/{name}.safetensors"
        assert (tmp_path / "run" / file).read_bytes() == (turbo.run / file).read_bytes()
    assert not (tmp_path / "run/checkpoints/baseline.safetensors").exists()
    for file in tmp_path.glob("run/checkpoints/*"):
        assert all(part.isfinite().all() for part in load_file(file).values())


def test_real_photos_are_prepared_once_and_train_a_captioner_from_glove(real_data, tmp_path):
    home, prepared = tmp_path / "home", tmp_path / "prepared"
    options = ["--preset", "smoke", "--job", "pretrain", "--out", prepared]
    job = run(home, "-m", "raycap", "prepare", real_data / "flickr8k", *options)
    assert job.status == 0, job.output
    vectors = real_data / "vectors/glove.6B.50d.subset.txt"
    flags = [
        "--preset",
        "smoke",
        "--xe.steps",
        "300",
        "--captioner.vectors",
        vectors,
        "--out",
        tmp_path / "run",
    ]
    job = run(home, "jobs/pretrain.py", "--data", prepared, *flags)
    assert job.status == 0 and "\nfeatures" not in job.output, job.output
    assert read_json(tmp_path / "run/model/model.json")["settings"]["captioner"]["embedding"] == 50
    assert (
        read_json(tmp_path / "run/metrics.json")["scst"]["CIDEr"] > 0.12
    )  # captions of other photos score 0.07
