"""Slow and plain ways to get the right answer."""

import itertools
import math

import torch

from raycap.text.vocabulary import END, UNKNOWN


def log_probability(model, features, ids):
    """Of one caption for one image, by teacher forcing; decoding takes another path through the model."""
    logits = model(features[None], torch.tensor([[ids]])).index_fill(1, torch.tensor([UNKNOWN]), -math.inf)
    return logits.log_softmax(dim=1)[range(len(ids)), list(ids)].sum()


def all_captions(vocab, max_words):
    """Each ends in END."""
    words = range(UNKNOWN + 1, vocab)
    return [(*ids, END) for length in range(max_words + 1) for ids in itertools.product(words, repeat=length)]


def all_samples(vocab, steps):
    """All that sampling can give, the captions that are cut short included."""
    return all_captions(vocab, steps - 1) + list(itertools.product(range(UNKNOWN + 1, vocab), repeat=steps))


def trimmed(ids):
    ids = list(ids)
    return tuple(ids[: ids.index(END) + 1] if END in ids else ids)
