"""A captioner alone: cross-entropy, then self-critical training."""

from raycap.engine.datasets import DataSet
from raycap.engine.job import Job
from raycap.engine.loader import Loader
from raycap.engine.stage import Corpus, Source, Stage
from raycap.recipes.corpus import captioned_corpus
from raycap.recipes.settings import PretrainSettings
from raycap.terms.captions import FirstCrossEntropy, SelfCritical


def pretrain(settings: PretrainSettings, corpus: Corpus) -> list[Stage]:
    captions = Source("captioned", corpus.captioned, settings.xe.batch_size)
    xe = Stage("xe", corpus, settings.xe, [FirstCrossEntropy(captions)], compared=True)
    rewarded = Source("captioned", corpus.captioned, settings.scst.batch_size)
    scst = Stage("scst", corpus, settings.scst, [SelfCritical(rewarded)], after=(xe,), compared=True)
    return [xe, scst]


def pretrain_job(settings: PretrainSettings, data: DataSet) -> Job:
    def stages(loader: Loader) -> list[Stage]:
        return pretrain(settings, captioned_corpus(settings, loader.prepared(data), loader))

    return Job("pretrain", settings, stages, result="scst", control="xe")
