"""CaptionBot: one LSTM on a pooled image feature (Huang et al. 2018, section 4.1)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raycap.decoding.protocol import word_mask
from raycap.models.captioner import Captioner, next_word_distribution
from raycap.models.precision import lstm_precision
from raycap.models.settings import CaptionerSettings
from raycap.text.vocabulary import END


class Memory(NamedTuple):
    for_input: Tensor  # (images, hidden)
    for_output: Tensor  # (images, hidden)


class State(NamedTuple):
    image: Tensor  # (rows,)
    hidden: Tensor  # (rows, hidden)
    cell: Tensor  # (rows, hidden)


class LSTMCaptioner(Captioner):
    """The image joins the LSTM's input and its output at every word, which short runs need to use it."""

    def __init__(self, settings: CaptionerSettings, words: int, channels: int) -> None:
        super().__init__()
        hidden = settings.hidden
        self.embedding = nn.Embedding(words, settings.embedding)
        self.widen = nn.Identity() if settings.embedding == hidden else nn.Linear(settings.embedding, hidden)
        self.image = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, 2 * hidden))
        self.lstm = nn.LSTM(hidden, hidden, batch_first=True)
        self.add_output(settings)
        self.dropout = nn.Dropout(settings.dropout)
        self.feature_dropout = nn.Dropout(settings.feature_dropout)

    def forward(self, features: Tensor, captions: Tensor) -> Tensor:
        image = self.image(self.feature_dropout(_pooled(features)))
        for_input, for_output = image.repeat_interleave(captions.shape[1], dim=0)[:, None].chunk(2, dim=2)
        targets = captions.flatten(0, 1)  # (images * captions, length)
        inputs = self.dropout(self.widen(self.embedding(F.pad(targets, (1, -1), value=END))) + for_input)
        with lstm_precision(inputs) as inputs:
            hidden, _ = self.lstm(inputs)
        return self.logits(self.dropout((hidden + for_output)[word_mask(targets)]))

    def encode(self, features: Tensor) -> Memory:
        return Memory(*self.image(_pooled(features)).chunk(2, dim=1))

    def start(self, memory: Memory, images: Tensor) -> State:
        zeros = torch.zeros(len(images), self.lstm.hidden_size, device=images.device)
        return State(images, zeros, zeros)

    def step(self, memory: Memory, state: State, words: Tensor) -> tuple[Tensor, State]:
        inputs = self.widen(self.embedding(words)) + memory.for_input[state.image]
        hidden, cell = torch.lstm_cell(inputs, (state.hidden, state.cell), *self.lstm.parameters())
        logits = self.logits(hidden + memory.for_output[state.image])
        return next_word_distribution(logits), State(state.image, hidden, cell)


def _pooled(features: Tensor) -> Tensor:
    return F.layer_norm(features.mean(dim=1), features.shape[-1:])
