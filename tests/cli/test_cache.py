import os
import time

import pytest

from raycap.cli import main
from raycap.runs.folder import RunFolder

DAYS_UNUSED = {"captions/old/a.parquet": 40, "features/net/a.parquet": 10, "stages/xe.safetensors": 1}
NOT_THE_CACHES = {"runs/a/model.json", "cache/thesis/draft.tex"}


@pytest.fixture
def files(tmp_path):
    """Fills the home with files of 1 kB, and gives a function that names those that are left."""
    home = tmp_path / "home"
    ages = {f"cache/{name}": days for name, days in DAYS_UNUSED.items()} | dict.fromkeys(NOT_THE_CACHES, 99)
    for name, days in ages.items():
        (home / name).parent.mkdir(parents=True)
        (home / name).write_bytes(bytes(1000))
        os.utime(home / name, (time.time() - days * 86_400, time.time() - 99 * 86_400))
    return lambda: {name for name in ages if (home / name).exists()}


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ([], 3),
        (["--trim=0", "--dry-run"], 3),
        (["--trim=2.5kB"], 2),
        (["--older-than=5"], 1),
        (["--trim=0"], 0),
    ],
)
def test_trimming_takes_the_longest_unused_and_nothing_outside_the_cache(files, options, kept, capsys):
    main(["cache", *options])
    assert files() == NOT_THE_CACHES | {f"cache/{name}" for name in list(DAYS_UNUSED)[3 - kept :]}
    assert f"cache: {f'{kept}.0 kB' if kept else '0 bytes'}\n" in capsys.readouterr().out


def test_a_link_goes_and_what_it_leads_to_stays(files, tmp_path):
    (link := tmp_path / "home/cache/captions/linked").symlink_to(tmp_path / "home/runs")
    main(["cache", "--trim=0"])
    assert files() == NOT_THE_CACHES and not link.is_symlink()


def test_nothing_is_deleted_under_a_running_job_or_for_a_size_without_a_unit(files, tmp_path):
    with RunFolder(tmp_path / "run").held({}), pytest.raises(SystemExit, match="a job is using it"):
        main(["cache", "--trim=0"])
    with pytest.raises(SystemExit, match="20 is not a size"):
        main(["cache", "--trim=20"])
    assert len(files()) == 5
