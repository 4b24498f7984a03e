import shutil
from pathlib import Path

import pytest

from raycap.cli import build_parser, main
from raycap.cli.jobs import job_kind
from raycap.cli.options import request
from raycap.data.results import write_results
from raycap.engine.request import Request
from raycap.files import write_json
from raycap.metrics.captions import score_captions
from raycap.papers.reading import read_plan
from raycap.papers.settings import TurboSettings
from raycap.papers.table import Table
from raycap.runs.folder import RunFolder
from tests import local, tiny

ROOT = Path(__file__).parents[2]
REFERENCES = {
    str(number): record.captions for number, record in enumerate(tiny.scenes(12)[:12]) if number >= 4
}


@pytest.fixture
def jobs(monkeypatch):
    """The commands that were run. Each leaves a run whose turbo model is right about seed + 5 images."""
    commands = []

    def finish(command):
        arguments = build_parser().parse_args(command)
        settings = read_plan(request(arguments), TurboSettings).settings
        run = RunFolder(Path(arguments.out))
        local.claim(run, settings.model_dump(mode="json"))
        scores = {}
        for model, right in (("baseline", 2), ("turbo", settings.seed + 5)):
            captions = {
                key: texts[0] if n < right else "" for n, (key, texts) in enumerate(REFERENCES.items())
            }
            write_results(run.captions(model), captions)
            scores[model] = score_captions(captions, REFERENCES).values | {"IS_judge": right}
        write_json(run.metrics, scores)
        run.record(mlflow_run_id="id", finished=True)
        commands.append(run.path.name)

    monkeypatch.setattr("raycap.cli.experiments._run", finish)
    return commands


@pytest.mark.parametrize("path", sorted(ROOT.glob("tables/*.yaml")), ids=lambda path: path.stem)
@pytest.mark.parametrize("preset", ["laptop", "paper"])
def test_each_row_has_a_config_that_resolves(path, preset):
    table = Table.read(path)
    for (run,) in table.runs(path.parent, range(1)).values():
        assert job_kind(table.job).resolve(Request({"preset": preset}, str(run.config))).preset == preset


def test_the_headline_gets_the_seeds_and_finished_runs_are_kept(tmp_path, jobs):
    data = tiny.write_coco(tmp_path / "coco", train=4, val=8)
    command = ["table", str(ROOT / "tables/turbo-2.yaml"), f"--data={data}", f"--out={tmp_path / 'out'}"]
    main([*command, "--seeds=2", "--device=cpu"])
    main([*command, "--seeds=3", "--device=cpu"])
    assert jobs == ["turbo-xe-0", "turbo-rl-0", "turbo-rl-1", "turbo-rl-2"]
    lines = (tmp_path / "out/table.md").read_text().splitlines()
    scores, *gains = [line for line in lines if line.startswith("| Turbo LSTM-RL")]
    assert scores.startswith("| Turbo LSTM-RL | 3 |") and scores.endswith("| - (0.175) | 6.0 (26.8) |")
    assert len(gains) == 2 and all("| Baseline LSTM-RL |" in line and "-0." not in line for line in gains)
    with pytest.raises(SystemExit, match=r"other settings \(beta1 is 0.5"):
        main([*command, "--beta1=0.1", "--device=cpu"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("headline: Turbo", "headline: Turbot", "no row with a config is named 'Turbot LSTM-RL'"),
        (", 26.83]", "]", "needs 6 figures"),
        ("turbo-rl.yaml", "nothing.yaml", "nothing.yaml: No such file"),
        ("job: turbo", "job: gan", "job: Input should be"),
    ],
)
def test_a_bad_table_is_refused_before_any_job(tmp_path, jobs, old, new, message):
    for folder in ("tables", "configs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    path = tmp_path / "tables/turbo-2.yaml"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SystemExit, match=message):
        main(["table", str(path), "--max-images=4"])
    assert not jobs
