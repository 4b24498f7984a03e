"""Up-Down: an attention LSTM, soft attention over regions, and a language LSTM (Anderson et al. 2018)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from raycap.decoding.ids import word_mask
from raycap.models.captioner import Captioner, next_word_distribution
from raycap.models.settings import CaptionerSettings
from raycap.text.vocabulary import END


class Memory(NamedTuple):
    values: Tensor  # (images, regions, hidden)
    keys: Tensor  # (images, regions, attention)
    padding: Tensor  # (images, regions)
    overview: Tensor  # (images, 2 * hidden): for the attention LSTM, and for the output


class State(NamedTuple):
    image: Tensor  # (rows,)
    attention_hidden: Tensor  # (rows, hidden), as are the next three
    attention_cell: Tensor
    language_hidden: Tensor
    language_cell: Tensor


class UpDownCaptioner(Captioner):
    """A region of zeros is padding. As in `LSTMCaptioner`, the image joins the output at every word."""

    def __init__(self, settings: CaptionerSettings, words: int, channels: int) -> None:
        super().__init__()
        hidden = settings.hidden
        self.embedding = nn.Embedding(words, settings.embedding)
        self.widen = nn.Linear(settings.embedding, hidden)
        self.region = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU())
        self.overview = nn.Linear(hidden, 2 * hidden)
        self.key = nn.Linear(hidden, settings.attention)
        self.query = nn.Linear(hidden, settings.attention, bias=False)
        self.relevance = nn.Linear(settings.attention, 1, bias=False)
        self.attention_lstm = nn.LSTMCell(2 * hidden, hidden)
        self.language_lstm = nn.LSTMCell(2 * hidden, hidden)
        self.add_output(settings)
        self.dropout = nn.Dropout(settings.dropout)
        self.feature_dropout = nn.Dropout(settings.feature_dropout)

    def forward(self, features: Tensor, captions: Tensor) -> Tensor:
        memory = self._memory(features, self.feature_dropout)
        outputs, _ = self._follow(memory, captions, self.dropout)
        return self.logits(self.dropout(outputs[word_mask(captions.flatten(0, 1))]))

    def attention(self, features: Tensor, captions: Tensor) -> Tensor:
        """(images, length, regions): where it looks as it writes each word of (images, length) ids."""
        return self._follow(self.encode(features), captions[:, None], nn.Identity())[1]

    def encode(self, features: Tensor) -> Memory:
        return self._memory(features, nn.Identity())

    def start(self, memory: Memory, images: Tensor) -> State:
        zeros = torch.zeros(len(images), self.language_lstm.hidden_size, device=images.device)
        return State(images, zeros, zeros, zeros, zeros)

    def step(self, memory: Memory, state: State, words: Tensor) -> tuple[Tensor, State]:
        own = Memory(*(part[state.image] for part in memory))
        output, _, state = self._advance(own, state, self.widen(self.embedding(words)))
        return next_word_distribution(self.logits(output)), state

    def _memory(self, features: Tensor, dropout: nn.Module) -> Memory:
        present = features.any(dim=2)
        present[:, 0] = True  # so that a blank image has something to attend to
        values = self.region(dropout(F.layer_norm(features, features.shape[-1:]))) * present[..., None]
        mean = values.sum(dim=1) / present.sum(dim=1, keepdim=True)
        return Memory(values, self.key(values), ~present, self.overview(mean))

    def _follow(self, memory: Memory, captions: Tensor, dropout: nn.Module) -> tuple[Tensor, Tensor]:
        """Outputs and attention weights for (images, captions, length) ids, a row for each caption."""
        images = torch.arange(len(captions), device=captions.device).repeat_interleave(captions.shape[1])
        inputs = dropout(self.widen(self.embedding(F.pad(captions.flatten(0, 1), (1, -1), value=END))))
        state, outputs, weights = self.start(memory, images), [], []
        for word in inputs.unbind(dim=1):
            output, weight, state = self._advance(memory, state, word)
            outputs.append(output)
            weights.append(weight)
        return torch.stack(outputs, dim=1), torch.stack(weights, dim=1)

    def _advance(self, memory: Memory, state: State, word: Tensor) -> tuple[Tensor, Tensor, State]:
        """One word. Each entry of `memory` serves an equal run of rows, so no region is copied."""
        images = len(memory.values)
        for_input, for_output = memory.overview.repeat_interleave(len(word) // images, dim=0).chunk(2, dim=1)
        attention_state = self.attention_lstm(
            torch.cat([word + for_input, state.language_hidden], dim=1),
            (state.attention_hidden, state.attention_cell),
        )
        query = self.query(attention_state[0]).unflatten(0, (images, -1))
        # (images, rows of an image, regions)
        relevance = self.relevance(torch.tanh(memory.keys[:, None] + query[:, :, None]))[..., 0]
        weights = relevance.masked_fill(memory.padding[:, None], -math.inf).softmax(dim=2)
        attended = (weights @ memory.values).flatten(0, 1)
        language_state = self.language_lstm(
            torch.cat([attended, attention_state[0]], dim=1), (state.language_hidden, state.language_cell)
        )
        output = language_state[0] + attended + for_output
        return output, weights.flatten(0, 1), State(state.image, *attention_state, *language_state)
