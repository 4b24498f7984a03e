"""A model on a base as its user calls it: with many required words, and with facts."""

import pytest

import raycap
from raycap.cli import main
from raycap.decoding.constraints import contains
from raycap.decoding.settings import SearchSettings
from raycap.errors import InputError
from raycap.files import read_json
from raycap.text.facts import Facts
from raycap.text.phrases import holds
from raycap.text.tokenizer import tokenize
from raycap.vlm.config import VlmConfig
from raycap.vlm.loading import load_captioner
from raycap.vlm.model import VlmModel
from raycap.vlm.network import checked_base
from raycap.vlm.settings import DEFAULT_PROMPT, Base
from tests import local, tiny, tiny_bases

pytestmark = pytest.mark.slow
TEN_WORDS = ["dog", "cat", "pug", "star", "circle", "square", "café", "zebra", "ball", "tree"]
PHOTOS = [scene.open() for scene in tiny.scenes(8)[:2]]


def untrained(folder, prompt=DEFAULT_PROMPT, columns=()):
    base = checked_base(Base(name=tiny_bases.write_base(folder), prompt=prompt))
    search = SearchSettings(beam_size=2, max_words=40)
    config = VlmConfig(base=base, search=search, precision="float32", facts=Facts(columns=columns))
    return VlmModel(config, load_captioner(base, tiny.CPU, "float32").eval())


def lacking(caption):
    return [word for word in TEN_WORDS if not holds(caption, [word, f"{word}s"])]


@pytest.mark.filterwarnings("ignore:.*length limit")  # random weights seldom end a caption
@pytest.mark.long
def test_ten_required_words_all_stand_in_the_caption(tmp_path, monkeypatch):
    """An automaton over words would need 1,024 states for them."""
    untrained(tmp_path / "base").save(tmp_path / "model")
    PHOTOS[0].save(photo := tmp_path / "photo.png")
    (caption,) = raycap.load(tmp_path / "model", "cpu").caption(photo, must=TEN_WORDS)
    assert not lacking(caption)

    local.without_ray(monkeypatch)
    must = [f"--must={word}" for word in TEN_WORDS]
    main(["caption", str(tmp_path / "model"), str(photo), *must, f"--out={tmp_path / 'captions.json'}"])
    (row,) = read_json(tmp_path / "captions.json")
    assert not lacking(row["caption"])


@pytest.fixture(scope="module")
def with_facts(tmp_path_factory):
    prompt = "Describe it. Maker: {maker}. Year: {year}."
    return untrained(tmp_path_factory.mktemp("base"), prompt, columns=("maker", "year"))


def test_a_completion_has_its_photos_facts_in_the_prompt(with_facts, monkeypatch):
    prompts = []

    def prefill(features, real=with_facts.captioner.prefill):
        prompts.extend(features.prompts)
        return real(features)

    monkeypatch.setattr(with_facts.captioner, "prefill", prefill)
    facts = [{"maker": "Leica", "year": 1954}, {"maker": "Škoda"}]
    captions = with_facts.complete(PHOTOS, [contains("star")] * 2, facts=facts)
    assert all("star" in tokenize(caption) for caption in captions)

    with_facts.complete(PHOTOS[:1], [contains("star")])
    assert prompts == ["Describe it. Maker: Leica. Year: 1954.", "Describe it. Maker: Škoda.", "Describe it."]


@pytest.mark.parametrize(
    ("facts", "message"),
    [
        ([{"maker": "Leica"}], "Got 2 photos, but not as many mappings of facts"),
        ([{}, {"brand": "Leica"}], "Photo 1: has the fact 'brand', and the model takes maker, year"),
    ],
    ids=["too few", "another name"],
)
def test_a_completion_says_which_facts_it_lacks(with_facts, facts, message):
    with pytest.raises(InputError, match=message):
        with_facts.complete(PHOTOS, [contains("star")] * 2, facts=facts)
