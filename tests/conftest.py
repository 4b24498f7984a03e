import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # test modules import Ray before raycap can say so
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["OMP_WAIT_POLICY"] = "passive"  # a job shares its cores with other tests
for name in (
    "RAY_ADDRESS",
    "RAYCAP_DATA",
    "RAYCAP_DEVICE",
    "RAYCAP_PRESET",
    "MLFLOW_TRACKING_URI",
    "MLFLOW_EXPERIMENT_NAME",
):
    os.environ.pop(name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process runs all whole jobs on Ray, since each takes 6 GB. A file keeps its fixtures together."""

    def is_job(item):
        return item.path.parent.name == "jobs" and bool(item.get_closest_marker("ray"))

    items.sort(key=lambda item: not is_job(item))
    for item in items:
        item.add_marker(pytest.mark.xdist_group("jobs" if is_job(item) else item.path.stem))


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Each stage of a base collects garbage, and would walk all that was ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYCAP_HOME", str(tmp_path / "home"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("RAYCAP_TEST_DATA"):
        pytest.skip("RAYCAP_TEST_DATA does not name a folder of real photos")
    return Path(os.environ["RAYCAP_TEST_DATA"]).resolve()
