"""The words that a job's models know, and their pre-trained vectors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from raycap.errors import InputError
from raycap.files import fingerprint
from raycap.models.embeddings import Vectors, joined_vectors, stand_in
from raycap.models.settings import HUB, CaptionerSettings
from raycap.text.tokenizer import tokenize
from raycap.text.vectors import read_vectors
from raycap.text.vocabulary import SPECIAL_WORDS, Vocabulary


@dataclass(frozen=True)
class WordTable:
    vocabulary: Vocabulary
    vectors: Vectors
    added: int = 0
    """How many words at the vocabulary's end were added for labels."""

    @classmethod
    def of(cls, known: Vocabulary, settings: CaptionerSettings, wanted: Sequence[str] = ()) -> "WordTable":
        """`known`, and after it those `wanted` words that have a vector."""
        sources = settings.vector_sources
        if not sources:
            return cls(known, {})
        if not settings.tied and len(sources) == 1 and not sources[0].startswith(HUB):
            return cls(known, read_vectors(Path(sources[0]), known))
        vectors = joined_vectors(sources, [*known.words, *wanted])
        vocabulary = Vocabulary([*known.words, *(word for word in wanted if word in vectors)])
        if settings.tied:  # a frozen embedding cannot learn the words that have no vector
            table = np.stack(list(vectors.values()))
            length = float(np.linalg.norm(table, axis=1).mean())
            lacking = (word for word in vocabulary.words if word not in vectors)
            vectors |= {word: stand_in(word, table.shape[1], length) for word in lacking}
        return cls(vocabulary, vectors, len(vocabulary) - len(known))

    @property
    def width(self) -> int:
        return len(next(iter(self.vectors.values())))

    @cached_property
    def vectors_version(self) -> str:
        return fingerprint({word: vector.tobytes().hex() for word, vector in self.vectors.items()})


def caption_vocabulary(images: Iterable[Sequence[str]], min_count: int) -> Vocabulary:
    vocabulary = Vocabulary.from_captions((tokenize(text) for group in images for text in group), min_count)
    if len(vocabulary) == len(SPECIAL_WORDS):
        raise InputError(f"No word is in the captions {min_count} times; lower --captioner.min-count.")
    return vocabulary
