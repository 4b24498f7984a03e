import pytest
from filelock import Timeout

from raycap.errors import InputError
from raycap.home import lock
from raycap.locations import location
from raycap.runs.folder import RunFolder


def test_a_run_folder_is_held_against_a_job_with_another_home(tmp_path, monkeypatch):
    run = RunFolder(tmp_path / "run")
    with run.held({}):
        monkeypatch.setenv("RAYCAP_HOME", str(tmp_path / "other"))
        with pytest.raises(InputError, match="another job is using it"), run.held({}):
            pass
    with run.held({}):
        assert run.config.is_file()


@pytest.mark.parametrize("subject", ["{}/new/coco", "s3://bucket{}/run"])
def test_any_other_output_is_held_against_another_home_too(subject, tmp_path, monkeypatch):
    subject = location(subject.format(tmp_path))
    with lock(subject):
        monkeypatch.setenv("RAYCAP_HOME", str(tmp_path / "other"))
        with pytest.raises(Timeout):
            lock(subject).acquire(blocking=False)


def test_a_folder_with_only_an_unfinished_write_is_unused(tmp_path):
    (tmp_path / ".config.yaml.0a1b2c3d.partial").write_text("forma")
    with RunFolder(tmp_path).held({"seed": 1}):
        assert "seed: 1" in (tmp_path / "config.yaml").read_text()


def test_a_refused_folder_gets_no_lock_file(tmp_path):
    (tmp_path / "thesis.partial").touch()
    with pytest.raises(InputError, match="not an empty folder"), RunFolder(tmp_path).held({}):
        pass
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.partial"]
