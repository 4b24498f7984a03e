"""A model on a base in real use: long captions, many clients, a changed folder, and its memory."""

import base64
import gc
import io
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import torch
from PIL import Image

import raycap
from raycap.cli import main
from raycap.decoding.protocol import token_mask
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.runs.events import Scored
from raycap.runs.serving import as_mlflow_model
from raycap.text.vocabulary import END
from raycap.vlm.lora import LoraLinear
from raycap.vlm.network import FrozenBase
from raycap.vlm.processor import tokenizer_of
from raycap.vlm.settings import DEFAULT_BASE, Base
from raycap.vlm.spec import StoredImageTokens
from tests import local, tiny, tiny_bases
from tests.jobs.harness import Process, environment, free_port, listens

pytestmark = pytest.mark.slow
PHOTOS = [scene.image for scene in tiny.scenes(8)[:8]]
QUICK = {"preset": "smoke", "precision": "float32", "java_metrics": False}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Also counts the captioners in memory at each event."""
    folder, alive = tmp_path_factory.mktemp("private"), []
    tiny.write_archive(folder)
    options = {
        "data": str(folder / "captioned"),
        "labelled": str(folder / "labelled"),
        "search.max_words": 14,
        "max_validation": 4,
    }
    options |= {
        "base": tiny_bases.write_base(folder / "base"),
        "tagger": tiny_bases.write_tagger(folder / "tagger"),
    }

    def count(event):
        if getattr(event, "step", None) == 0 or isinstance(event, Scored):
            alive.append(len(text_layers() - before) // 4)

    def text_layers():
        """A tiny base has four that are this wide."""
        layers = (layer for layer in gc.get_objects() if type(layer) is LoraLinear)
        return {id(layer) for layer in layers if layer.base_layer.out_features == 48}

    gc.collect()
    before = text_layers()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCAP_HOME", str(folder / "home"))
        result = local.run("train", QUICK | options, folder / "run", listen=count)
    result.alive = alive
    return result


def test_a_stage_has_one_base_in_memory(run):
    assert len(run.alive) >= 3 and set(run.alive) == {1}


@pytest.mark.parametrize("family", tiny_bases.SHARED)
def test_an_extractor_has_no_text_layers_and_gives_the_same_features(family, tmp_path):
    base = Base(name=tiny_bases.write_base(tmp_path / "base", family))
    photos = [Image.open(io.BytesIO(PHOTOS[0]))]
    image_tokens = StoredImageTokens(base, "float32").encoder(tiny.CPU)
    assert not image_tokens.__self__.text_model.layers
    assert torch.equal(image_tokens(photos), FrozenBase(base, tiny.CPU, "float32").image_tokens(photos))


@pytest.mark.parametrize("base", [DEFAULT_BASE, "none"])
@pytest.mark.parametrize(
    "text",
    [
        "एक बूढ़ा आदमी बाज़ार में लकड़ी की गाड़ी पर ताज़ी सब्ज़ियाँ और फल बेच रहा है।",
        "Ein älterer Marktverkäufer schiebt seinen hölzernen Gemüsewagen über die regennasse Hauptstraße, "
        "während zwei Schulkinder mit gelben Regenschirmen an der Straßenbahnhaltestelle warten.",
    ],
)
def test_the_longest_caption_is_learnt_whole_and_can_be_written(base, text, tmp_path, monkeypatch):
    monkeypatch.setattr("raycap.lstm.recipe.checked_backbone", lambda settings, **_: settings)
    for number, scene in enumerate(tiny.scenes(40)[:40]):
        (tmp_path / f"{number}.jpg").write_bytes(scene.image)
        (tmp_path / f"{number}.txt").write_text(text if number < 2 else "A star.")
    settings = local.plan_job("train", Request({"data": str(tmp_path), "base": base})).settings
    limit = settings.search.max_words
    if base == "none":
        assert limit >= len(text.split())
    else:
        hub_tokenizer = tokenizer_of(Base(name=base)).hub_tokenizer
        assert limit >= len(hub_tokenizer.encode(text)) > 40


@pytest.mark.parametrize(
    ("text", "is_known"),
    [
        ("An elderly greengrocer pushes his wooden cart across the wet street.", True),
        ("Reebok Men Premier Ultra Silver Sports Shoes", True),
        ("Ein älterer Verkäufer schiebt seinen hölzernen Wagen über die nasse Straße.", False),
        ("एक बूढ़ा आदमी बाज़ार में लकड़ी की गाड़ी पर ताज़ी सब्ज़ियाँ और फल बेच रहा है।", False),
        ("一个老人在市场上卖新鲜的蔬菜和水果。", False),
    ],
)
def test_the_plan_says_where_the_base_hardly_knows_the_language(text, is_known, tmp_path):
    for number, scene in enumerate(tiny.scenes(12)[:12]):
        (tmp_path / f"{number}.jpg").write_bytes(scene.image)
        (tmp_path / f"{number}.txt").write_text(text)
    lines = []
    local.plan_job("train", Request({"data": str(tmp_path)}), lines.append)
    assert any("hardly knows" in line and "multilingual --base" in line for line in lines) != is_known


def test_no_limit_cuts_a_training_caption(run):
    stage, text = run.experiment.stage("xe"), "A star. " * 30
    rows = stage.sources[0].shards[0].read(stage.model.columns, 0, 1)
    rows = rows.drop_columns("captions").append_column("captions", [[[text]]])
    ids = stage.model.collate(rows, tiny.CPU).captions[0, 0]
    assert stage.model.tokenizer.text(ids.tolist()) == text.strip()
    assert token_mask(ids).all() and ids[-1] == END


@pytest.mark.long
def test_a_served_model_gives_eight_clients_what_it_gives_one(run, tmp_path):
    def ask(photo):
        body = {"dataframe_records": [{"image": base64.b64encode(photo).decode()}]}
        answer = requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=300)
        assert answer.ok, answer.text
        return answer.json()["predictions"][0]["caption"]

    port, serve = free_port(), ["mlflow", "models", "serve", "--env-manager=local"]
    with (
        as_mlflow_model(run.folder / "model") as folder,
        Process(tmp_path, environment(tmp_path), *serve, f"--model-uri={folder}", f"--port={port}") as server,
        ThreadPoolExecutor(8) as clients,
    ):
        server.until(lambda: listens(port))
        alone = list(map(ask, PHOTOS))
        assert list(clients.map(ask, PHOTOS * 3)) == alone * 3 and len(set(alone)) > 1


def test_an_export_names_no_folder_of_its_maker_and_turns_photos_upright(run, tmp_path):
    main(["export", str(run.folder), str(out := tmp_path / "plain")])
    private = str(run.folder.parent).encode()
    assert not [file.name for file in out.rglob("*.*") if private in file.read_bytes()]
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (60, 40)).save(photo := tmp_path / "turned.jpg", exif=exif)
    code = "".join(re.findall(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL))
    exec(code, found := {"folder": str(out), "photo": photo})
    assert found["picture"].size == (40, 60)


def test_a_base_whose_weights_changed_is_refused(run, tmp_path):
    weights = Path(run.job.settings.base, "model.safetensors")
    kept = shutil.copy(weights, tmp_path)
    try:
        weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\1")
        for use in (
            lambda: raycap.load(run.folder),
            lambda: main(["export", str(run.folder), str(tmp_path / "plain")]),
            lambda: local.plan_job(
                "train", Request({"start": str(run.folder), "data": run.job.settings.data})
            ),
        ):
            with pytest.raises((InputError, SystemExit), match="has other weights"):
                use()
    finally:
        shutil.copy(kept, weights)
