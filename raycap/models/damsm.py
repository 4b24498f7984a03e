"""The encoders of the Deep Attentional Multimodal Similarity Model (Xu et al. 2018, section 3.2)."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from raycap.decoding.ids import word_mask
from raycap.models.settings import TextEncoderSettings


class Text(NamedTuple):
    words: Tensor  # (captions, length, width)
    sentence: Tensor  # (captions, width)
    mask: Tensor  # (captions, length); END counts as a word, so no row is empty
    ids: Tensor  # (captions, length)


class ImageCode(NamedTuple):
    regions: Tensor  # (images, regions, width)
    whole: Tensor  # (images, width)


class TextEncoder(nn.Module):
    def __init__(self, settings: TextEncoderSettings, words: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(words, settings.embedding)
        self.dropout = nn.Dropout(settings.dropout)
        self.lstm = nn.LSTM(settings.embedding, settings.width // 2, batch_first=True, bidirectional=True)

    def forward(self, ids: Tensor) -> Text:
        mask = word_mask(ids)
        embedded = self.dropout(self.embedding(ids))
        packed = pack_padded_sequence(embedded, mask.sum(1).cpu(), batch_first=True, enforce_sorted=False)
        with torch.autocast(ids.device.type, enabled=False):  # small, and the matching loss is touchy
            outputs, (last, _) = self.lstm(packed)
        words, _ = pad_packed_sequence(outputs, batch_first=True, total_length=ids.shape[1])
        # DAMSM's cosines ignore the sentence's length; the GAN takes it up sooner at unit scale.
        sentence = last.transpose(0, 1).flatten(1)
        return Text(words, F.rms_norm(sentence, sentence.shape[1:]), mask, ids)


class ImageEncoder(nn.Module):
    """Maps a frozen backbone's regions into the space of the words."""

    def __init__(self, settings: TextEncoderSettings, channels: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout(settings.dropout)
        self.regions = nn.Linear(channels, settings.width, bias=False)
        self.whole = nn.Linear(channels, settings.width)

    def forward(self, regions: Tensor) -> ImageCode:
        each, whole = (F.layer_norm(part, part.shape[-1:]) for part in (regions, regions.mean(dim=1)))
        # Whole channels are dropped, the same in every region: neighbours would give single values away.
        kept = self.dropout(torch.ones_like(whole))
        return ImageCode(self.regions(each * kept[:, None]).float(), self.whole(whole * kept).float())
