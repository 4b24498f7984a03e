"""Real networks and real rows, at sizes that take milliseconds."""

import json
import os
from dataclasses import dataclass, replace
from functools import cache
from unittest import mock

import torch

from raycap.data.prepared import read_prepared
from raycap.data.record import DataSet, key_of
from raycap.data.scenes import draw_scenes
from raycap.engine.job import Experiment
from raycap.engine.model import Context, Networks
from raycap.engine.request import Request
from raycap.engine.settings import JobSettings
from raycap.engine.stage import make_step
from raycap.lstm.captionbot import LSTMCaptioner
from raycap.lstm.embeddings import WordTable
from raycap.lstm.settings import CaptionerSettings
from raycap.lstm.spec import LstmSpec, channels_in
from raycap.lstm.vocabulary import Vocabulary
from raycap.papers.features import TurboSpec, observer_of
from raycap.papers.judges import JudgeData
from raycap.papers.models import feature_extractor
from raycap.papers.settings import TurboSettings
from raycap.papers.turbo import with_attngan
from raycap.papers.validation import PaperValidation
from raycap.text.tokenizer import tokenize
from tests import local

CPU = torch.device("cpu")
OPTIONS = {
    "preset": "smoke",
    "precision": "float32",
    "backbone.name": "test_convnext.r160_in1k",
    "backbone.size": 32,
    "backbone.pretrained": False,
    "judging.judge": "test_resnet.r160_in1k",
    "judging.size": 32,
    "captioner.embedding": 8,
    "captioner.hidden": 12,
    "text_encoder.width": 8,
    "drawing.size": 16,
    "drawing.width": 4,
    "drawing.discriminator_width": 4,
    "search.max_words": 10,
    "picks.samples": 4,
}


def vocabulary(size):
    """With the two special words."""
    return Vocabulary(f"word{index}" for index in range(2, size))


def captioner(words, channels=6, sharpness=3.0):
    """`words` is a vocabulary, or its size.

    The output layer is scaled up, so that the captions differ clearly in probability.
    """
    settings = CaptionerSettings(embedding=5, hidden=7, dropout=0, feature_dropout=0)
    model = LSTMCaptioner(settings, vocabulary(words) if isinstance(words, int) else words, channels)
    model.output.weight.data *= sharpness
    return model


@cache
def scenes(count):
    return draw_scenes(count).records


def settings(options=None, base=OPTIONS):
    return Request(base | (options or {})).resolve(TurboSettings)


def keyed(records):
    return [replace(record, key=key_of(record.image)) for record in records]


def stored_photos(release):
    return [record.content() for record in read_prepared(release / "data").records if record.split == "train"]


def planned(name, options, records, say=lambda line: None):
    """A paper's job on these records, in place of the scenes."""
    with mock.patch("raycap.papers.reading.read_data", return_value=DataSet("scenes", "scenes", records)):
        return local.plan_job(name, Request(options), say)


@dataclass(frozen=True)
class Bench:
    """A job's stages, to be run by hand in this process."""

    settings: JobSettings
    experiment: Experiment
    device: torch.device = CPU

    @property
    def model(self):
        return self.experiment.stages[-1].model

    @property
    def context(self):
        return Context(self.model, self.device)

    @property
    def observer(self):
        return observer_of(self.context)

    def stage(self, name):
        return self.experiment.stage(name)

    def shards(self, source_name="captioned"):
        sources = (source for stage in reversed(self.experiment.stages) for source in stage.sources)
        return next(source.shards for source in sources if source.name == source_name)

    def build(self, network_name):
        stages = reversed(self.experiment.stages)
        builder = next(stage.trains[network_name] for stage in stages if network_name in stage.trains)
        return builder(self.context)

    def step(self, stage_name, networks):
        return make_step(self.stage(stage_name), self.context, networks)

    def trained_model(self, networks):
        return self.model.trained_model(networks, self.device)


class TurboBench(Bench):
    def networks(self):
        """As the GAN's pre-training starts with them: DAMSM is frozen."""
        networks = Networks()
        for name in ("captioner", "damsm", "gan", "judges"):
            networks.add_module(name, self.build(name))
        networks.damsm.requires_grad_(False).eval()
        return networks.to(self.device)

    def rows(self):
        """All the training photos, with every column that a stage may stream."""
        small = ["small_features", "small_regions", "small_log_posterior", "small_pixels"]
        return self.shards()[0].read([*self.model.columns, *small])

    def batch(self):
        return self.context.collate(self.rows())


def turbo_bench(folder, settings, device=CPU, train=4, val=2):
    """Turbo learning on a few scenes, all of them captioned."""
    records = keyed(scenes(train + val)[: train + val])
    extractor = feature_extractor(settings)
    with mock.patch.dict(os.environ, RAYCAP_HOME=str(folder / "home")):
        store = local.feature_cache(settings).extract(extractor, records)
        captioned, held_out = store.shards(records[:train]), store.shards(records[train:])

    captions = (tokenize(text) for record in scenes(train + val) for text in record.captions)
    words = WordTable(Vocabulary.from_captions(captions, min_count=1), {})
    captioner = LstmSpec.of(settings, words, channels_in(captioned, extractor, settings))
    model = TurboSpec.around(captioner, settings)

    validation = PaperValidation(held_out, is_scenes=True)
    judges = JudgeData(captioned, held_out=0, drawings=settings.judges.drawings, siglip=None)
    stages = with_attngan(settings, model, validation, judges, captioned, captioned)
    return TurboBench(settings, Experiment(stages, validation), device)


def write_coco(root, train=8, val=3, year=2017):
    """Scenes in COCO's layout, with ids from 0."""
    (root / "annotations").mkdir(parents=True)
    numbered = list(enumerate(scenes(train + val)))
    for split, part in (("train", numbered[:train]), ("val", numbered[train : train + val])):
        (root / f"{split}{year}").mkdir()
        for number, record in part:
            (root / f"{split}{year}" / f"{number}.jpg").write_bytes(record.image)
        document = {
            "images": [{"id": number, "file_name": f"{number}.jpg"} for number, _ in part],
            "annotations": [
                {"image_id": n, "caption": text} for n, record in part for text in record.captions
            ],
        }
        (root / "annotations" / f"captions_{split}{year}.json").write_text(json.dumps(document))
    return root


def write_archive(root):
    """As a user has them: 20 photos with a table of captions, 12 in label folders, and 6 with neither."""
    records = scenes(60)
    folders = ["captioned"] * 20 + ["labelled/Shiba_Inu", "labelled/zebra"] * 6 + ["bare"] * 6
    for folder, record in zip(folders, records, strict=False):
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / f"{record.id}.jpg").write_bytes(record.image)
    rows = [f'{record.id}.jpg,"{text}"\n' for record in records[:20] for text in record.captions]
    (root / "captioned/captions.csv").write_text("".join(["image,caption\n", *rows]))
    return root
