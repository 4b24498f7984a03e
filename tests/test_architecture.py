"""What import-linter's contracts cannot say. They are in pyproject.toml."""

import json
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import grimp
import pytest

from tests import tiny, tiny_bases
from tests.jobs.harness import options
from tests.train_jobs import kinds, on_base

ROOT = Path(__file__).parents[1]
TRAIN_AND_LIST_MODULES = """
import json, pathlib, sys
import pytest
from raycap.cli import main
from tests import local

local.without_ray(pytest.MonkeyPatch())
listing, *arguments = sys.argv[1:]
main(["train", *arguments])
pathlib.Path(listing).write_text(json.dumps(list(sys.modules)))
"""


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions count too, and so do those for type checking alone."""
    graph = grimp.build_graph("raycap", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    in_order = list(TopologicalSorter(imports).static_order())  # names the files of any circle
    assert in_order.index("raycap.engine.stage") < in_order.index("raycap.vlm.recipe")


@pytest.mark.long
def test_the_default_job_imports_nothing_from_lstm_or_papers(tmp_path):
    photos = tiny.write_archive(tmp_path)
    tiny_bases.write_base(photos / "base")
    settings = on_base(photos) | {name: path for name, (path,) in kinds(photos).items()}
    settings |= {"max_images": 99, "out": tmp_path / "run"}

    listing = tmp_path / "modules.json"
    command = [sys.executable, "-c", TRAIN_AND_LIST_MODULES, listing, *options(settings)]
    subprocess.run(command, cwd=ROOT, check=True)

    modules = [name.split(".") for name in json.loads(listing.read_text())]
    packages = {parts[1] for parts in modules if parts[0] == "raycap" and len(parts) > 1}
    assert packages & {"vlm", "lstm", "papers"} == {"vlm"}
    assert (tmp_path / "run/model/weights.safetensors").is_file()
