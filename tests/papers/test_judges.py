"""The loop's judges: what they see, how much they weigh, and what happens where none knows anything."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.optimize
import torch
import torch.nn.functional as F

from raycap.data.shards import column
from raycap.papers import perception
from raycap.papers.judges import JudgedReranker, Judges, measured_weights
from raycap.papers.turbo_step import TurboStep
from tests import local, tiny, tiny_bases
from tests.methods.test_pseudo_labels import cider


def square(top, left, colour, height=8, width=8):
    canvas = torch.full((1, 3, 32, 32), -0.5)
    canvas[0, :, top : top + height, left : left + width] = torch.tensor(colour)[:, None, None]
    return canvas


def test_one_space_sees_colours_and_the_other_edges():
    red, orange = (1.0, -1.0, -1.0), (1.0, 0.0, -1.0)
    pictures = torch.cat([square(12, 12, red), square(14, 8, red, 4, 16), square(3, 20, orange)])
    for space, like_the_first in ((perception.colours, 1), (perception.edges, 2)):
        codes = F.normalize(space(pictures))
        assert (codes[1:] @ codes[0]).argmax() + 1 == like_the_first


def test_a_judge_weighs_only_what_it_adds_to_the_captioner():
    torch.manual_seed(0)

    def knowing(strength):
        return strength * torch.eye(80) + torch.randn(80, 80)

    of_captioner, wise = knowing(1.0), knowing(1.5)
    judges = {"echo": of_captioner / 2, "blind": knowing(0), "contrary": knowing(-1.5), "wise": wise}
    weights = measured_weights(of_captioner, judges)

    def loss(both):
        logits = both[0] * of_captioner.double() + both[1] * wise.double()
        return F.cross_entropy(logits.T, torch.arange(80)).item()

    expected = scipy.optimize.minimize(loss, np.ones(2), method="Nelder-Mead").x[1]
    assert weights.pop("wise") == pytest.approx(expected, rel=0.02)
    assert "contrary" not in weights and weights.get("blind", 0) < 0.2
    del judges["wise"]
    assert measured_weights(of_captioner, judges) == {}


def test_judges_that_know_nothing_seldom_get_a_weight_and_two_that_agree_both_do():
    torch.manual_seed(0)
    of_captioner = torch.eye(30) + torch.randn(30, 30)
    trials = [
        measured_weights(of_captioner, dict(zip("abc", torch.randn(3, 30, 30), strict=True)))
        for _ in range(200)
    ]
    assert sum(map(bool, trials)) < 16

    wise = 2 * torch.eye(30) + torch.randn(30, 30)
    assert measured_weights(of_captioner, {"one": wise, "twin": wise}).keys() == {"one", "twin"}


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return tiny.turbo_bench(tmp_path_factory.mktemp("bench"), tiny.settings(), train=6)


@torch.no_grad()
def test_each_distinct_sentence_is_drawn_once_whatever_its_batch(bench):
    networks, (loop,) = bench.networks(), bench.stage("turbo").terms
    judges, drawn = Judges(loop.judges, bench.context, networks), []
    judges.generator.register_forward_hook(lambda module, inputs, output: drawn.append(len(inputs[1])))
    written = judges.captions_by_photo[0][0]
    first = judges.sentences(["red red", "blue on a wall", "Red, red!", written])["colours"]
    again = judges.sentences(["blue on a wall"])["colours"]
    assert drawn == [2 * loop.judges.drawings] and torch.equal(first[3], judges.written["colours"][0])
    alone = Judges(loop.judges, bench.context, networks).sentences(["blue on a wall"])["colours"]
    torch.testing.assert_close(again, alone, atol=0.02, rtol=0)


@torch.no_grad()
def test_a_proposals_score_is_its_votes_and_for_the_best_its_drawings_fit(bench):
    networks, (loop,) = bench.networks(), bench.stage("turbo").terms
    reranker = JudgedReranker(Judges(loop.judges, bench.context, networks), {"colours": 3.0, "edges": 5.0})
    judges, photo = reranker.judges, bench.batch().parts(1)[2]
    written = [caption for captions in judges.captions_by_photo for caption in captions]
    proposals = [written[0], written[11], "a red wall", written[21]]

    def fit(photos, sentences):
        return 3 * photos["colours"] @ sentences["colours"].T + 5 * photos["edges"] @ sentences["edges"].T

    weights = F.normalize(fit(judges.voter_photos, judges.written).softmax(dim=0)[2], p=1, dim=0)
    votes = cider(proposals, written, judges.captions_by_photo)
    expected = votes @ weights - votes.mean(dim=1)
    best = expected.topk(2).indices
    (own_fit,) = fit(judges.photos(photo), judges.sentences([proposals[index] for index in best]))
    expected[best] += 0.1 * (own_fit - own_fit.min())
    torch.testing.assert_close(reranker(proposals, photo), expected, atol=2e-3, rtol=0)


def test_with_no_judge_the_unlabelled_photos_change_no_weight(bench, monkeypatch):
    def after_a_step(weights, with_unlabelled):
        torch.manual_seed(0)
        networks, batch = bench.networks(), bench.batch()
        monkeypatch.setattr("raycap.papers.turbo_step.weigh_judges", lambda *_: weights)
        step = bench.step("turbo", networks)
        assert isinstance(step, TurboStep)
        step(batch, *[replace(batch, features=-batch.features)] * with_unlabelled)
        return networks

    def changed(weights):
        alone, with_more = (after_a_step(weights, flag).state_dict() for flag in (False, True))
        return {name.partition(".")[0] for name in alone if not torch.equal(alone[name], with_more[name])}

    assert changed({}) == set()
    assert changed({"colours": 5.0}) == {"captioner", "damsm", "gan"}
    judges = after_a_step({}, False).judges
    judges.measured_photos.fill_(20)
    assert "no judge knew more than the captioner" in judges.finding()


@pytest.mark.slow
def test_a_job_measures_its_judges_on_photos_that_no_pre_training_saw(tmp_path):
    options = tiny.OPTIONS | {"max_images": 96, "captioned": 80, "xe.steps": 2, "damsm.steps": 2}
    options |= {"gan.steps": 2, "turbo.steps": 2, "judges.text": tiny_bases.write_tagger(tmp_path / "siglip")}
    result = local.run("turbo", options, tmp_path / "run")

    def photos(stage):
        return list(column(result.experiment.stage(stage).sources[0].shards, "id"))

    (loop,) = result.experiment.stage("turbo").terms
    measuring = list(column(loop.judges.voters, "id"))[: loop.judges.held_out]
    assert len(measuring) == 16 and loop.judges.names == ["text", "colours", "edges"]
    assert photos("xe") == photos("damsm") == photos("gan") == photos("turbo")[16:]
    assert measuring == photos("turbo")[:16] and "On 16 held-out photos" in result.text
