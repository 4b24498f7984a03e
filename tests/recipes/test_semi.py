import pickle
from dataclasses import replace

import pytest
import torch

from raycap.cli import main
from raycap.data.discovery import read_photos
from raycap.data.record import RawData
from raycap.data.shards import column
from raycap.models.trained import TrainedModel
from raycap.objectives.turbo import unlabelled_loss
from raycap.recipes.launch import recipe_for
from raycap.recipes.program import Program
from raycap.recipes.workshop import Networks
from raycap.runs.folder import RunFolder
from tests import tiny, tiny_ps3

OPTIONS = {"captioned": 4, "captioner.min_count": 1}


def set_up(folder, records=None, options=None):
    records = records or tiny.scenes(12)
    folder.mkdir(exist_ok=True)
    recipe = recipe_for(tiny.recipe(OPTIONS | (options or {})).settings, RawData("", "", records))
    workshop = recipe.workshop(tiny_ps3.corpus(folder, recipe, records), tiny.CPU)
    torch.manual_seed(0)
    draws = recipe.settings.draws == "pixels"
    columns = tiny.rows(workshop.corpus).column_names if draws else ["captions", "features"]
    batches = [
        workshop.collate(shards[0].read(columns))
        for shards in (workshop.corpus.train, workshop.corpus.unlabelled)
    ]
    networks = tiny.networks(workshop) if draws else Networks()
    networks.captioner = workshop.build("captioner")
    return recipe, workshop, networks, batches


def trained(folder, records, draws):
    """The weights after a step of every stage."""
    recipe, workshop, networks, batches = set_up(folder, records, {"gamma": 0.5, "draws": draws})
    networks.requires_grad_(True).train()
    for stage in recipe.stages():
        stage.make_step(workshop, networks)(*batches[: 1 + bool(stage.second)])
    assert b"secret" not in pickle.dumps((recipe, workshop.corpus))
    assert len(list(column(workshop.corpus.unlabelled, "id"))) == 8
    return networks.state_dict()


@pytest.mark.parametrize("draws", ["pixels", "features"])
def test_replacing_every_hidden_caption_changes_no_weight(tmp_path, draws):
    def with_secrets(rows):
        return [
            replace(one, captions=("A secret.",)) if n in rows else one
            for n, one in enumerate(tiny.scenes(12))
        ]

    first = trained(tmp_path / "a", tiny.scenes(12), draws)
    torch.testing.assert_close(
        trained(tmp_path / "b", with_secrets(range(4, 12)), draws), first, atol=0, rtol=0
    )
    with pytest.raises(AssertionError):
        trained(tmp_path / "c", with_secrets([3]), draws)


@pytest.mark.parametrize(("beta1", "gamma"), [(1, 0), (0, 0), (0, 1)])
def test_each_term_of_equations_9_and_10_reaches_the_captioner_alone(tmp_path, beta1, gamma):
    recipe, workshop, networks, batches = set_up(tmp_path, options={"gamma": gamma})
    assert recipe.settings.beta1 == 0.85
    alpha, cycle = tiny.step(recipe, "turbo", workshop, networks).loop.unlabelled(batches[1])
    loss = unlabelled_loss(alpha, cycle, beta1)
    assert loss.item() == pytest.approx(
        (alpha if beta1 else -cycle.reward if gamma else cycle.cross_entropy).item()
    )
    loss.backward()
    assert networks.captioner.output.weight.grad.any()
    assert all(weight.grad is None for weight in networks.gan.parameters())


def test_without_pixels_the_control_lacks_only_the_unlabelled_photos(tmp_path):
    def after_a_step(name, count):
        options = {"draws": "features", "control_learning_rate": 1e-3, "turbo.learning_rate": 1e-3}
        recipe, workshop, networks, batches = set_up(tmp_path, options=options)
        tiny.step(recipe, name, workshop, networks)(*batches[:count])
        workshop.model(networks).save(tmp_path / f"{name}{count}")
        return TrainedModel.load(tmp_path / f"{name}{count}")

    control, alone, turbo = after_a_step("baseline", 1), after_a_step("turbo", 1), after_a_step("turbo", 2)
    assert control.captioner.output.weight.equal(alone.captioner.output.weight)
    assert not control.captioner.output.weight.equal(turbo.captioner.output.weight)
    assert turbo.painter is None


def test_keeping_every_caption_shares_the_supervised_pre_training(tmp_path):
    records = [replace(one, captions=()) if 4 <= n < 12 else one for n, one in enumerate(tiny.scenes(12))]
    semi, workshop, _, _ = set_up(tmp_path, records)
    plain, run = tiny.recipe({"captioner.min_count": 1}), RunFolder(tmp_path / "run")
    ours = Program.plan(semi, workshop.corpus, run, 1).checkpoints
    theirs = Program.plan(plain, tiny_ps3.corpus(tmp_path, plain, records), run, 1).checkpoints
    assert {name for name in ours if ours[name] == theirs[name]} == {"xe", "damsm", "gan"}


def test_a_folder_of_photos_is_read_at_any_depth(tmp_path):
    for name in ("a.JPG", "trip/b.png", ".cache/c.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert {record.id for record in read_photos(tmp_path).records} == {"a.JPG", "trip/b.png"}


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--captioned=9", "8 images have captions"),
        ("--captioned=8", "no image unlabelled"),
        ("--draws=features", "give --captioned or --unlabelled"),
        ("--draws=features --captioned=4 --reward=bleu", "leave out --reward"),
        ("--unlabelled=nowhere", "not a folder"),
    ],
)
def test_a_job_with_nothing_unlabelled_is_refused(option, message):
    with pytest.raises(SystemExit, match=message):
        main(["turbo", "--max-images=8", *option.split()])
