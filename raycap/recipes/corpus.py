"""What the recipes share: the corpus of some captioned photos, and the model that a run starts from."""

from collections.abc import Sequence

from raycap.data.prepared import PreparedData
from raycap.data.settings import SCENES
from raycap.data.shards import Shard, column
from raycap.engine.loader import Loader
from raycap.engine.settings import JobSettings
from raycap.engine.stage import Corpus, Start
from raycap.errors import InputError
from raycap.evaluation.validation import Validation
from raycap.files import file_fingerprint
from raycap.locations import location
from raycap.models.trained import WEIGHTS, model_folder, read_description
from raycap.models.word_table import WordTable, caption_vocabulary
from raycap.recipes.settings import LabelTeachingSettings
from raycap.text.vocabulary import Vocabulary


def captioned_corpus(settings: JobSettings, data: PreparedData, loader: Loader) -> Corpus:
    train, val = loader.features(data.captioned("train"), data.captioned("val"))
    validation = Validation(val, photos=data.captioned("val"), is_scenes=data.source_format == SCENES)
    return Corpus(train, validation, words_of(train, settings), channels=loader.channels)


def words_of(shards: Sequence[Shard], settings: JobSettings) -> WordTable | None:
    if settings.pretrained:
        return None
    return WordTable.of(
        caption_vocabulary(column(shards, "captions"), settings.captioner.min_count), settings.captioner
    )


def start_of(settings: LabelTeachingSettings) -> Start | None:
    return stored_model(settings.start) if settings.start else None


def stored_model(run: str) -> Start:
    folder = model_folder(location(run))
    return Start(str(folder), file_fingerprint(folder / WEIGHTS))


def start_vocabulary(settings: LabelTeachingSettings) -> Vocabulary | None:
    return read_description(model_folder(location(settings.start)))[1] if settings.start else None


def start_names(settings: LabelTeachingSettings) -> dict[str, tuple[str, ...]]:
    return read_description(model_folder(location(settings.start)))[0].names if settings.start else {}


def check_start_fits(settings: LabelTeachingSettings, words: WordTable) -> None:
    if settings.start and words.vectors and words.width != settings.captioner.embedding:
        raise InputError(
            f"{settings.start}: its embeddings are {settings.captioner.embedding} wide, and the vectors "
            f"{words.width}; give --captioner.vectors those that it was trained with."
        )
