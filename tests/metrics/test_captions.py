import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from raycap.data.results import read_scored
from raycap.metrics.captions import score_captions
from raycap.metrics.cider import DocumentFrequencies
from raycap.metrics.ngrams import NGrams
from raycap.text.tokenizer import tokenize

WORDS = ["a", "dog", "cat", "runs"]
REAL = [
    ("captions_val2014_fakecap_results.json", "fakecap_references.json"),
    ("show_and_tell_val2017_results.json", "captions_val2017.json"),
]


def sentences(shortest):
    return st.lists(st.sampled_from(WORDS), min_size=shortest, max_size=9).map(" ".join)


corpora = st.lists(
    st.tuples(sentences(0), st.lists(sentences(1), min_size=1, max_size=4)), min_size=2, max_size=6
)


def pycocoevalcap(captions, references):
    results = {key: [text] for key, text in captions.items()}
    ground_truth = {key: references[key] for key in captions}
    bleu, _ = Bleu(4).compute_score(ground_truth, results, verbose=0)
    scores = {f"Bleu_{n}": value for n, value in enumerate(bleu, start=1)}
    return scores | {
        "ROUGE_L": Rouge().compute_score(ground_truth, results)[0],
        "CIDEr": Cider().compute_score(ground_truth, results)[0],
    }


@given(corpora)
def test_scores_equal_pycocoevalcaps(corpus):
    captions, references = (dict(enumerate(part)) for part in zip(*corpus, strict=True))
    assert score_captions(captions, references).values == pytest.approx(
        pycocoevalcap(captions, references), abs=1e-9
    )


@pytest.mark.long
@pytest.mark.parametrize("files", REAL)
def test_real_scores_equal_pycocoevalcaps_on_the_same_tokens_and_from_raw_text(real_data, files):
    if not shutil.which("java"):
        pytest.skip("Stanford's tokenizer needs Java")
    captions, known, _ = read_scored(*(real_data / "results" / name for name in files))
    references = known.captions
    ours = score_captions(captions, references).values
    same_tokens = pycocoevalcap(
        {key: " ".join(tokenize(text)) for key, text in captions.items()},
        {key: [" ".join(tokenize(text)) for text in group] for key, group in references.items()},
    )
    assert ours == pytest.approx(same_tokens, abs=1e-6)

    stanford = PTBTokenizer().tokenize
    theirs = stanford({key: [{"caption": text}] for key, text in captions.items()})
    ground_truth = stanford({key: [{"caption": text} for text in group] for key, group in references.items()})
    assert ours == pytest.approx(
        pycocoevalcap({key: group[0] for key, group in theirs.items()}, ground_truth), abs=5e-4
    )


@pytest.mark.parametrize("separator", ["\n", "\r", "\u2028", " ||| "])
def test_separators_inside_a_caption_score_as_spaces(separator):
    def scores(gap):
        captions = {1: f"a dog{gap}runs", 2: "", 3: "a cat"}
        return score_captions(captions, {1: [f"a{gap}dog runs"], 2: ["a bird"], 3: ["a cat sits"]}).values

    assert scores(separator) == scores(" ")


def test_one_image_alone_gets_a_warning():
    values, notes = score_captions({1: "a dog"}, {1: ["a dog"]})
    assert values["CIDEr"] == 0 and "weight is zero" in notes[0]


def test_document_frequencies_add_up_over_parts():
    images = [[text.split() for text in group] for group in (["a dog", "a dog runs"], ["a cat"], ["a dog"])]
    whole, parts = (
        DocumentFrequencies.of([NGrams.of(images)]),
        DocumentFrequencies.of(NGrams.of([i]) for i in images),
    )
    probe = NGrams.of([[["dog"]]])
    assert whole.weights(probe) == parts.weights(probe) == pytest.approx(np.log(3 / 2))
