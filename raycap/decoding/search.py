"""Batched beam search."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.decoding.protocol import Decoder
from raycap.decoding.settings import SearchSettings
from raycap.text.vocabulary import END


class Found(NamedTuple):
    ids: Tensor
    """(images, max_words + 1), padded with END."""
    score: Tensor
    """(images,): the log-probability, after the length penalty."""


@torch.no_grad()
def beam_search(model: Decoder, features: Tensor, settings: SearchSettings) -> Found:
    """The best caption for each image.

    A caption ends only when END wins a place in the beam, or at the length limit. Scoring END for
    every hypothesis would find likelier but useless captions, such as "a man".
    """
    images, beams, steps = len(features), settings.beam_size, settings.max_words + 1
    every = torch.arange(images, device=features.device)
    memory = model.encode(features)
    state = model.start(memory, every.repeat_interleave(beams))
    ids = every.new_full((images * beams, steps), END)
    scores = torch.full((images, beams), -math.inf, device=features.device)
    scores[:, 0] = 0
    best = Found(ids[::beams].clone(), torch.full_like(scores[:, 0], -math.inf))

    for step in range(steps):
        log_probabilities, state = model.step(memory, state, ids[:, step - 1])  # END before the first word
        if step == steps - 1:
            log_probabilities = log_probabilities[:, END : END + 1]
        vocab = log_probabilities.shape[1]
        # (images, beams * vocab)
        scores, choice = (scores.view(-1, 1) + log_probabilities).view(images, -1).topk(beams)
        rows, words = (every[:, None] * beams + choice // vocab).flatten(), choice % vocab
        ids, state = ids[rows], model.reorder(state, rows)
        ids[:, step] = words.flatten()

        ended = scores.masked_fill(words != END, -math.inf) / (step + 1) ** settings.length_penalty
        score, beam = ended.max(dim=1)
        better = (score > best.score)[:, None]
        best = Found(torch.where(better, ids[every * beams + beam], best.ids), score.maximum(best.score))
        scores = scores.masked_fill(words == END, -math.inf)
        if (scores.amax(dim=1) / steps**settings.length_penalty <= best.score).all():
            break
    return best
