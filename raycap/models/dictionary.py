"""English words by how common they are, from the vocabulary of the default word vectors."""

import sys
from functools import cache

from raycap.errors import InputError
from raycap.files import read_json
from raycap.models.settings import DEFAULT_VECTORS, HUB


@cache
def english_words() -> dict[str, int]:
    """Empty where it cannot be had, since labels can do without it."""
    from raycap.models.hub import fetch

    try:
        file = fetch(DEFAULT_VECTORS.removeprefix(HUB), "tokenizer.json")
    except InputError as error:
        print(f"raycap: labels such as `tenniscourt` may stay one word. {error}", file=sys.stderr)
        return {}
    return {word: rank for word, rank in read_json(file)["model"]["vocab"].items() if word.isalpha()}
