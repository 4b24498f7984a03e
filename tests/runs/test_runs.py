import io

import pytest
from rich.console import Console

from raycap.errors import InputError
from raycap.runs.events import Progress
from raycap.runs.folder import RunFolder
from raycap.runs.terminal import Terminal
from raycap.runs.tracking import tracked
from tests import local


def test_a_run_with_other_settings_is_refused_and_left_whole(tmp_path):
    run = RunFolder(tmp_path / "run")
    local.claim(run, {"captioner": {"hidden": 8}})
    local.claim(run, {"captioner": {"hidden": 8}})
    before = run.config.read_text()
    with pytest.raises(InputError, match=r"captioner\.hidden is 8, not 9"):
        local.claim(run, {"captioner": {"hidden": 9}})
    assert run.config.read_text() == before


def test_a_folder_of_other_files_is_refused(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(InputError, match="not an empty folder"):
        local.claim(RunFolder(tmp_path), {})


def test_output_may_not_go_where_ray_will_delete_it(tmp_path, monkeypatch):
    (folder := tmp_path / "runtime_resources/working_dir_files/_ray_pkg_0").mkdir(parents=True)
    monkeypatch.chdir(folder)
    with pytest.raises(InputError, match="absolute path"):
        RunFolder.choose("runs/a", "turbo")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_gets_a_bar_and_a_pipe_one_plain_line(monkeypatch, is_terminal):
    monkeypatch.setenv("TERM", "xterm")
    screen = io.StringIO()
    terminal = Terminal(Console(file=screen, force_terminal=is_terminal, width=100))
    for step in range(101):
        terminal.show(Progress("xe", step, 100, {"cross_entropy": 2.5}))
    terminal.say("[red]:smile:")
    shown = screen.getvalue()
    assert "100/100" in shown and "cross_entropy 2.50" in shown and "[red]:smile:" in shown
    assert ("━" in shown) == ("\x1b" in shown) == is_terminal
    assert is_terminal or shown.count("\n") == 2


def test_mlflow_honours_its_uri_and_marks_how_a_run_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/it's mine.db")
    for error, status in ((ValueError, "FAILED"), (KeyboardInterrupt, "KILLED")):
        with pytest.raises(error), tracked("turbo", 'it\'s "x"') as tracker:
            raise error
        assert tracker.client.get_run(tracker.run_id).info.status == status
    assert (tmp_path / "it's mine.db").exists()
    assert tracker.how_to_open.endswith("""it'"'"'s mine.db'""")
