"""The commands of the README and the guide, in their order, with a tiny base and without Ray."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest

from raycap.cli import jobs, main
from raycap.photos.results import read_results
from tests import local, tiny, tiny_bases
from tests.test_train import SMALL, on_base

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A home with the folders that the pages speak of."""
    archive, home = tiny.write_archive(tmp_path / "archive"), tmp_path / "user"
    folders = {"photos": "captioned", "test-photos": "captioned", "species": "labelled", "archive": "bare"}
    for name, source in folders.items():
        shutil.copytree(archive / source, home / name)
    (home / "Downloads").mkdir()
    (home / "Downloads/corrections.csv").write_text(
        f"image,caption\n{min((home / 'archive').iterdir())},A wall.\n"
    )
    tiny_bases.write_base(tmp_path / "base")

    def launch(job, asked):
        quick = {"preset": "smoke", "search.max_words": 14, "no_control": asked.out != str(home / "runs/a")}
        networks = SMALL if asked.options.get("base") == "none" else on_base(tmp_path)
        local.run(job.name, quick | networks | asked.options, Path(asked.out))

    monkeypatch.setattr(jobs, "launch", launch)
    monkeypatch.chdir(home)
    return home


def run_commands(page, home):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    for line in "".join(blocks).replace("\\\n", " ").splitlines():
        if line.startswith("raycap "):
            main([word.replace("~", str(home)) for word in shlex.split(line, comments=True)[1:]])


def test_the_readme_leads_to_captions(user):
    run_commands("README.md", user)
    assert len((user / "captions.csv").read_text().splitlines()) == 1 + 6


def test_the_demo_has_labelled_photos_to_learn_from_and_others_to_show(tmp_path, capsys):
    runpy.run_path(ROOT / "jobs/demo_photos.py")["main"](tmp_path / "demo")
    main(["inspect", str(tmp_path / "demo")])
    plan = capsys.readouterr().out
    assert "learns 6, from 36 labelled photos" in plan and "12 labelled photos are set aside" in plan
    assert len({file.read_bytes() for file in tmp_path.glob("demo/*/*/*.jpg")}) == 48


def test_the_guide_leads_to_an_exported_and_a_small_model(user):
    run_commands("docs/guide.md", user)
    first, second = (json.loads((user / f"runs/{run}/split.json").read_text()) for run in "ab")
    assert len(second["trained_on"]) == len(first["trained_on"]) + 1  # the corrected photo
    assert len(read_results(user / "review.html")) == 6
    assert list(user.glob("runs/b/evaluations/*/report.html")) and (user / "exported/config.json").is_file()
    assert json.loads((user / "runs/small/model/model.json").read_text())["words"]
