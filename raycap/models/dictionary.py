"""English words by how common they are, from the vocabulary of the default word vectors."""

from functools import cache

from raycap.files import read_json
from raycap.models.hub import fetch
from raycap.models.settings import DEFAULT_VECTORS, HUB


@cache
def english_words() -> dict[str, int]:
    pieces = read_json(fetch(DEFAULT_VECTORS.removeprefix(HUB), "tokenizer.json"))["model"]["vocab"]
    return {word: rank for word, rank in pieces.items() if word.isalpha()}
