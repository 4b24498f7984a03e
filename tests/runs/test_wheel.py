import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

import raycap
from raycap.locations import files_below
from raycap.runs.serving import as_mlflow_model


@pytest.mark.slow
def test_an_mlflow_model_installs_its_own_raycap_with_no_index(tmp_path):
    with as_mlflow_model(Path(__file__).parents[1] / "stored/0.2.0/run/model") as folder:
        lines = (folder / "requirements.txt").read_text().split()
        (wheel,) = (line for line in lines if not line.startswith("mlflow"))
        install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={tmp_path}"]
        subprocess.run([sys.executable, "-m", "pip", *install, wheel], cwd=folder, check=True)
    (installed,) = distributions(path=[str(tmp_path)])
    assert installed.version == raycap.__version__ and any(r.startswith("torch") for r in installed.requires)
    for name in ("runs/serving.py", "evaluation/report.html"):
        assert (tmp_path / "raycap" / name).read_bytes() == Path(raycap.__path__[0], name).read_bytes()


@pytest.mark.slow
def test_an_install_from_a_git_url_has_every_file_and_the_command(tmp_path):
    root, clone, site = Path(raycap.__path__[0]).parent, tmp_path / "clone", tmp_path / "site"
    shutil.copytree(root / "raycap", clone / "raycap", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(root / name, clone)
    for step in ("init -q", "add .", "-c user.name=a -c user.email=a@example.org commit -qm a"):
        subprocess.run(["git", *step.split()], cwd=clone, check=True)
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", "--no-build-isolation"]
    subprocess.run(
        [sys.executable, "-m", "pip", *install, f"--target={site}", f"git+{clone.as_uri()}"], check=True
    )
    assert files_below(site / "raycap").keys() == files_below(clone / "raycap").keys()
    said = subprocess.check_output(
        [site / "bin/raycap", "--version"], env={"PYTHONPATH": str(site)}, text=True
    )
    assert said.strip() == raycap.__version__
