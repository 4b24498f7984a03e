import pickle
from dataclasses import replace

import pytest
import torch

from raycap.cli import main
from raycap.engine.agenda import Agenda
from raycap.engine.context import Networks
from raycap.engine.stage import make_step
from raycap.models.trained import TrainedModel
from raycap.papers.equations import unlabelled_loss
from raycap.photos.readers.discovery import read_data
from raycap.photos.settings import DataSettings
from raycap.photos.shards import column
from raycap.runs.folder import RunFolder
from tests import local, tiny

OPTIONS = {"captioned": 4, "captioner.min_count": 1}


def semi_stages(records, options):
    job = tiny.planned("turbo", tiny.OPTIONS | options, records)
    return job.settings, local.stages(job)


def set_up(records=None, options=None):
    settings, stages = semi_stages(records or tiny.scenes(12), OPTIONS | (options or {}))
    context = tiny.Bench(settings, stages)
    torch.manual_seed(0)
    draws = settings.draws == "pixels"
    columns = tiny.rows(context.corpus).column_names if draws else ["captions", "features"]
    batches = [
        context.collate(shards[0].read(columns))
        for shards in (context.corpus.captioned, context.shards("unlabelled"))
    ]
    networks = tiny.networks(context) if draws else Networks()
    networks.captioner = context.build("captioner")
    return stages, context, networks, batches


def trained(records, draws):
    """The weights after a step of every stage, and all that workers are sent."""
    stages, context, networks, batches = set_up(records, {"gamma": 0.5, "draws": draws})
    networks.requires_grad_(True).train()
    for stage in stages:
        make_step(stage, context, networks)(*batches[: len(stage.sources)])
    assert len(list(column(context.shards("unlabelled"), "id"))) == 8
    return networks.state_dict(), pickle.dumps(stages)


@pytest.mark.parametrize("draws", ["pixels", "features"])
def test_replacing_every_hidden_caption_changes_no_weight(tmp_path, draws):
    def with_secrets(rows):
        return [
            replace(one, captions=("A secret.",)) if n in rows else one
            for n, one in enumerate(tiny.scenes(12))
        ]

    def same(weights):
        return all(torch.equal(weights[name], first[name]) for name in first)

    first, _ = trained(tiny.scenes(12), draws)
    hidden, sent = trained(with_secrets(range(4, 12)), draws)
    assert same(hidden) and b"secret" not in sent
    visible, sent = trained(with_secrets([3]), draws)
    assert not same(visible) and b"secret" in sent


@pytest.mark.parametrize(("beta1", "gamma"), [(1, 0), (0, 0), (0, 1)])
def test_each_term_of_equations_9_and_10_reaches_the_captioner_alone(tmp_path, beta1, gamma):
    _, context, networks, batches = set_up(options={"gamma": gamma})
    assert context.settings.beta1 == 0.85
    alpha, cycle = context.loop(networks, networks.gan.average).unlabelled(batches[1])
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
        _, context, networks, batches = set_up(options=options)
        stage = context.stages[name]
        if count < len(stage.sources):
            stage = stage.without("unlabelled", name=name)
        make_step(stage, context, networks)(*batches[:count])
        context.as_model(networks).save(tmp_path / f"{name}{count}")
        return TrainedModel.load(tmp_path / f"{name}{count}")

    control, alone, turbo = after_a_step("baseline", 1), after_a_step("turbo", 1), after_a_step("turbo", 2)
    assert control.captioner.output.weight.equal(alone.captioner.output.weight)
    assert not control.captioner.output.weight.equal(turbo.captioner.output.weight)
    assert turbo.painter is None


def test_keeping_every_caption_shares_the_supervised_pre_training(tmp_path):
    records = [replace(one, captions=()) if 4 <= n < 12 else one for n, one in enumerate(tiny.scenes(12))]

    def weights(options):
        settings, stages = semi_stages(records, options)
        plan = Agenda.of(stages, settings, RunFolder(tmp_path / "run"), "turbo")
        return {name: own.weights for name, own in plan.stages.items()}

    ours, theirs = weights(OPTIONS), weights({"captioner.min_count": 1})
    assert {name for name in ours if ours[name] == theirs[name]} == {"xe", "damsm", "gan"}


def test_a_folder_of_photos_is_read_at_any_depth(tmp_path):
    for name in ("a.JPG", "trip/b.png", ".cache/c.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert {record.id for record in read_data(str(tmp_path), DataSettings(), "unlabelled").records} == {
        "a.JPG",
        "trip/b.png",
    }


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--captioned=9", "8 images have captions"),
        ("--captioned=8", "No image is left unlabelled"),
        ("--draws=features", "give --captioned or --unlabelled"),
        ("--draws=features --captioned=4 --reward=bleu", "leave out --reward"),
        ("--unlabelled=nowhere", "not a folder"),
    ],
)
def test_a_job_with_nothing_unlabelled_is_refused(option, message):
    with pytest.raises(SystemExit, match=message):
        main(["turbo", "--max-images=8", *option.split()])
