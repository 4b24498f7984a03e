"""Memory follows the base, and the result does not follow the memory."""

import csv
from types import SimpleNamespace

import pytest
import torch
import transformers

import raycap
from raycap.cli import main
from raycap.cluster import trainer
from raycap.cluster.slots import Plan, Slots
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.files import read_json
from raycap.methods.cross_entropy import cross_entropy
from raycap.models.weights import read_tensors
from raycap.runs.events import Progress
from raycap.runs.folder import RunFolder
from raycap.text.phrases import holds
from raycap.text.vocabulary import END
from raycap.train import make_plan
from raycap.vlm import preflight
from raycap.vlm.captioner import PromptedImages
from raycap.vlm.loading import load_captioner
from raycap.vlm.memory import GB, MemoryModel, MicroBatch, device_bytes, machine_bytes
from raycap.vlm.network import meta_model
from raycap.vlm.processor import model_inputs, processor_of
from raycap.vlm.settings import DEFAULT_BASE, GPU_BASE, Base, VlmSettings
from tests import local, tiny, tiny_bases

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("photos"), [("image", "caption", "label")]
    for number, scene in enumerate(tiny.scenes(20)[:20]):
        (folder / f"{number}.jpg").write_bytes(scene.image)
        cells_by_row = [(text, "") for text in scene.captions[:2]] if number < 12 else [("", "Zebra")]
        rows += [(f"{number}.jpg", *cells) for cells in cells_by_row]
    with (folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return folder


def train(photos, base, out):
    options = {"data": str(photos), "base": base, "tagger": tiny_bases.write_tagger(out.parent / "tagger")}
    options |= {"preset": "smoke", "no_control": True, "java_metrics": False, "precision": "float32"}
    options |= {
        "search.max_words": 12,
        "xe.batch_size": 5,
        "xe.learning_rate": 3e-3,
        "max_validation": 4,
    }
    return local.run("train", options, out)


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "florence2"])
def test_accumulated_and_checkpointed_updates_equal_plain_ones(family, photos, tmp_path, monkeypatch):
    """Also the validation, which then takes one photo at a time."""
    base, runs, sizes = tiny_bases.write_base(tmp_path / "base", family), [], set()
    for name in ("whole", "parts"):
        monkeypatch.setenv("RAYCAP_HOME", str(tmp_path / f"home-{name}"))
        runs.append(train(photos, base, tmp_path / name))
        monkeypatch.setattr(MemoryModel, "training_batch", lambda *_: MicroBatch(2, needs_checkpointing=True))
        monkeypatch.setattr(MemoryModel, "generation_batch", lambda *_: 1)
        monkeypatch.setattr(
            "raycap.methods.cross_entropy.cross_entropy",
            lambda model, features, *more: sizes.add(len(features)) or cross_entropy(model, features, *more),
        )
    assert sizes == {1, 2}
    whole, parts = (read_tensors(run.folder / "model/weights.safetensors", "captioner") for run in runs)
    assert all(weight.any() for weight in whole.values())
    torch.testing.assert_close(parts, whole, atol=2e-4, rtol=1e-3)
    whole, parts = (
        [event.terms["cross_entropy"] for event in run.events if isinstance(event, Progress) and event.terms]
        for run in runs
    )
    assert len(whole) == 4 and parts == pytest.approx(whole, rel=1e-4)
    assert read_json(runs[0].folder / "captions/final.json") == read_json(
        runs[1].folder / "captions/final.json"
    )


@pytest.mark.parametrize("family", ["smolvlm", "gemma3", "florence2"])
def test_checkpointing_comes_on_when_one_photo_would_not_fit_and_keeps_less(family, tmp_path):
    base = Base(name=tiny_bases.write_base(tmp_path, family))
    model = load_captioner(base, tiny.CPU, "float32")
    features = PromptedImages(model.encode_images([tiny.scenes(8)[0].open()]), [base.prompt])
    ids = torch.full((1, 2, 30), 9)

    def kept():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: sizes.append(tensor.nbytes), lambda packed: packed
        ):
            model(features, ids)
        return sum(sizes)

    assert model.training_batch_limit(2, 30) > 100
    usual = kept()
    model.device_bytes = model.memory.fixed + model.memory.training_per_photo(2, 30, checkpointing=False)
    assert model.training_batch_limit(2, 30) == 1 and kept() < usual / 4


@pytest.mark.parametrize("shared", [True, False])
def test_a_7b_model_fits_24_gb_by_the_estimate(shared, tmp_path):
    name, size = tiny_bases.describe_large(tmp_path), 0 if shared else 768
    settings = VlmSettings(base=name, picture_size=size, captions_per_image=5, search={"max_words": 40})
    memory = preflight._memory_model(settings, "cuda")
    assert memory.shares_prefix == shared
    assert memory.weights == pytest.approx(2 * 8.29e9, rel=0.01)  # its model card's

    def peak(training, generating):
        return preflight._peak_memory(settings, memory, training, generating, training_tokens=40)

    assert peak(MicroBatch(4), 32) > 24 * GB
    assert peak(memory.training_batch(24 * GB, 5, 40), memory.generation_batch(24 * GB, 40)) < 24 * GB


def test_the_plan_states_its_memory_and_refuses_what_cannot_fit(tmp_path, photos, monkeypatch, capsys):
    settings = VlmSettings(base=tiny_bases.describe_large(tmp_path), picture_size=768, precision="bfloat16")
    assert "GB on each GPU; a worker needs" in preflight.memory_line(
        settings.model_copy(update={"device": "cuda"})
    )
    monkeypatch.setattr(preflight, "device_bytes", lambda *_: 16 * GB)
    with pytest.raises(InputError, match=r"needs at least \d\d\.\d GB of memory, and the device has 16.0 GB"):
        preflight.memory_line(settings)
    monkeypatch.setattr(preflight, "device_bytes", lambda *_: 24 * GB)
    assert ", with checkpointing; " in preflight.memory_line(settings)
    main(["inspect", str(photos)])
    assert "GB for a worker and" in capsys.readouterr().out
    monkeypatch.setattr(preflight, "device_bytes", lambda *_: GB)
    for module in ("recipe", "network"):
        monkeypatch.setattr(
            f"raycap.vlm.{module}.whole_folder", lambda *_: pytest.fail("It fetches weights.")
        )
    with pytest.raises(SystemExit, match="give a smaller or quantised --base"):
        main(["train", f"--data={photos}", f"--out={tmp_path / 'run'}"])
    assert not (tmp_path / "run").exists()


def test_gpus_get_the_larger_base_unless_the_run_began_with_another(tmp_path, photos):
    def base(out=None, **options):
        asked = Request({"data": str(photos), **options}, out=out)
        return make_plan(asked).settings.base

    assert [base(device="cpu"), base(device="cuda")] == [DEFAULT_BASE, GPU_BASE]
    assert base(device="cuda", base="none") is None
    for began, device in ((DEFAULT_BASE, "cuda"), (GPU_BASE, "cpu")):
        local.claim(RunFolder(tmp_path / device), VlmSettings(base=began).model_dump(mode="json"))
        assert base(str(tmp_path / device), device=device) == began


def test_a_quantised_base_trains_captions_and_exports(tmp_path, photos):
    pytest.importorskip("bitsandbytes")
    whole, folder = tiny_bases.write_base(tmp_path / "whole", "llava"), tmp_path / "4-bit"
    how = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    kind = transformers.AutoModelForImageTextToText
    kind.from_pretrained(whole, quantization_config=how, device_map="cpu").save_pretrained(folder)
    processor_of(Base(name=whole)).save_pretrained(folder)
    run, base = train(photos, str(folder), tmp_path / "run"), Base(name=str(folder))
    model = raycap.load(run.folder)
    assert type(model.captioner.text_model.layers[0].mlp.up_proj.base_layer).__name__ == "Linear4bit"
    assert model.captioner.memory.weights < 0.9 * sum(
        weight.nbytes for weight in meta_model(base).parameters()
    )
    assert all(weight.any() for weight in model.captioner.adapter.values())  # the first layer's too
    assert holds(model.caption(photos / "0.jpg", must="pug")[0], ["pug", "pugs"])
    main(["export", str(run.folder), str(tmp_path / "export")])
    photo = tiny.scenes(8)[0].open()
    features = PromptedImages(model.encode_images([photo]), [base.prompt])
    with torch.no_grad():
        theirs = kind.from_pretrained(tmp_path / "export")(**model_inputs(base, [photo], base.prompt)).logits[
            0, -1
        ]
        ours = model.captioner(features, torch.full((1, 1, 1), END))[0]
    torch.testing.assert_close(ours.sort().values, theirs.sort().values, atol=2e-2, rtol=1e-2)


def test_the_workers_of_a_node_share_its_memory(monkeypatch):
    context = SimpleNamespace(get_world_rank=lambda: 1, get_local_world_size=lambda: 4)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    monkeypatch.setattr("ray.train.get_context", lambda: context)
    monkeypatch.setattr("ray.train.torch.get_device", lambda: tiny.CPU)
    monkeypatch.setattr(trainer, "take_slot", lambda slots: None)
    slots, shares = Slots(count=8, cpus=1, gpus=0, threads=1), []
    trainer._run_worker(
        lambda worker: shares.append(device_bytes(worker.device)), {}, Plan(slots, 1, slots), None
    )
    assert shares == [device_bytes(tiny.CPU, workers=4)] and shares[0] < machine_bytes() / 4
