"""Bad input gets one line, before anything heavy is even imported."""

import re
import subprocess
import sys

import pytest

from raycap.cli import main
from raycap.engine.request import Request, setting_fields
from raycap.papers.models import feature_extractor
from raycap.vlm.settings import VlmSettings
from tests import local, tiny

SCRIPT = """
import sys
from raycap.cli import main
try:
    main()
finally:
    print(sorted({"ray", "torch", "mlflow"} & sys.modules.keys()))
"""


def raycap(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-c", SCRIPT, *arguments], capture_output=True, text=True, cwd=folder
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["turbo", "--beta1", "2"], "--beta1 is 2, but it should be less than or equal to 1"),
        (["turbo", "--beta3", "1"], "unrecognized arguments: --beta3"),
        (["turbo", "--data", "nowhere"], "nowhere: no such file or folder"),
        (["turbo", "--data", "coco/annotations"], "no data set here"),
        (["turbo", "--data", "."], "has no captioned image"),
        (["turbo", "--data", "coco"], "captions_val2017.json, line 1, column 13: not valid JSON"),
        (["pretrain", "--captioner.vectors", "glove.txt"], "glove.txt: No such file"),
        (["pretrain", "--config", "c.yaml"], "c.yaml: No such file"),
        (["prepare", "scenes", "--out", "coco"], "not an empty folder"),
        (["caption", "model", "photo.jpg"], "photo.jpg: no such file"),
        (["caption", "model", "coco", "--sample", "--beam-size=2"], "not allowed with argument --sample"),
        (["caption", "model", "coco", "--workers=0"], "--workers: 0 is not a whole number above 0"),
        (["draw", "model", "a star"], "required: --out"),
        (["evaluate", "model", "coco", "--split=dev"], "--split: invalid choice"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, arguments, message):
    (tiny.write_coco(tmp_path / "coco") / "annotations/captions_val2017.json").write_text('{"images": [')
    result = raycap(tmp_path, *arguments)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "[]\n", 1)
    assert message in result.stderr
    assert not (tmp_path / "home").exists()


def test_help_describes_the_settings_without_heavy_imports(tmp_path):
    result = raycap(tmp_path, "turbo", "--help")
    assert "--drawing.spectral-norm true|false" in result.stdout and result.stdout.endswith("[]\n")


def test_no_job_imports_ray_before_it_can_be_told_to_stay_on_loopback():
    modules = "raycap.engine.driver, raycap.papers.turbo, raycap.vlm.recipe, raycap.lstm.recipe"
    script = f"import sys, raycap.cli, {modules}; raycap.cli.build_parser(); print('ray' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script]) == b"False\n"


def test_output_that_is_closed_early_ends_the_command_with_one_line():
    command = [sys.executable, "-m", "raycap", "inspect", "scenes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        assert process.stderr.read() == "raycap: stopped, since its output was closed early.\n"
    assert process.returncode == 1


@pytest.mark.parametrize(
    ("options", "job"),
    [
        (["--backbone.name=facebook/dinov2-small"], "ps3"),
        (["--backbone.grid=4"], "ps3"),
        (["--job=pretrain"], "pretrain"),
        ([], "turbo"),
    ],
)
def test_prepare_caches_the_features_that_its_job_asks_for(monkeypatch, options, job):
    extractors = []

    def store_features(settings, extractor, photos):
        extractors.append(extractor)

    monkeypatch.setattr("raycap.engine.driver.store_features", store_features)
    main(["prepare", "scenes", "--max-images=40", *options])
    backbone = dict(option.removeprefix("--").split("=") for option in options if "backbone" in option)
    planned = local.plan_job(job, Request(backbone | {"max_images": 40}))
    assert extractors == [feature_extractor(planned.settings)]


def test_train_shows_at_most_63_settings_beside_a_servers_and_the_default_model_uses_each(tmp_path):
    shown = set(re.findall(r"^  --([\w.-]+)", raycap(tmp_path, "train", "--help-all").stdout, re.MULTILINE))
    names = {name.replace("-", "_") for name in shown} - {"out", "config", "help_all"}
    assert names <= dict(setting_fields(VlmSettings)).keys()
    names -= {"server", "server_requests", "server_pictures", "budget"}  # those of a teacher on a server
    unused = {name for group in VlmSettings().unused().values() for name in group} - {"trusted_share"}
    assert 20 < len(names) <= 63 and not any({name, name.partition(".")[0]} & unused for name in names)


def test_the_small_captioners_settings_show_once_it_is_chosen(tmp_path):
    assert "--captioner.hidden" in raycap(tmp_path, "train", "--base=none", "--help-all").stdout


def test_a_sweep_of_train_lists_the_settings_that_it_can_search(tmp_path):
    (tmp_path / "space.yaml").write_text("job: train\nmetric: CIDEr\nspace: {xe.steps: [1, 2]}\n")
    assert "--xe.learning-rate" in raycap(tmp_path, "sweep", "space.yaml", "--help").stdout
