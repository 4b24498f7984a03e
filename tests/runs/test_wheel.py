import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path

import pytest

import raycap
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
