"""Objects whose captions are kept from training, so that only labels can teach them."""

from raycap.errors import InputError
from raycap.text.forms import WordForms
from raycap.text.labels import label_phrase

PROTOCOLS = {
    # Hendricks et al. 2016
    "coco": "bottle,bus,couch/sofa,microwave,pizza,racket/racquet,suitcase/luggage,zebra",
    "flickr8k": "bike/bicycle/biker/bicyclist/biking,boat,horse,skateboard/skateboarder/skateboarding,"
    "pool,frisbee,football,bird",
}
# The published split leaves out captions with this form, and the published F1 does not count it.
_NOT_SCORED = {"coco": {"buses"}}


def held_out(text: str | None, synonyms: WordForms) -> dict[str, tuple[str, ...]]:
    """Each object of a protocol or of `bike/bicycle,boat`, with every phrase that names it."""
    objects = {}
    for group in PROTOCOLS.get(text, text).split(",") if text else ():
        names = [label_phrase(name) for name in group.split("/")]
        if not all(names):
            raise InputError(f"--hold-out {text}: a name is empty; write it as `bike/bicycle,boat`.")
        objects[names[0]] = tuple(dict.fromkeys(form for name in names for form in synonyms.of(name)))
    return objects


def scored_forms(text: str | None, objects: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    left_out = _NOT_SCORED.get(text or "", set())
    return {name: tuple(form for form in forms if form not in left_out) for name, forms in objects.items()}
