"""Has a base write the gaps of a template. The caption is then put together, so it always has that form."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.form import first_part
from raycap.decoding.protocol import AfterPrefixes, Decoder, PhotoSubset
from raycap.decoding.search import Noise
from raycap.decoding.settings import SearchSettings
from raycap.models.generation import Generated
from raycap.text.english import ARTICLES
from raycap.text.phrases import WORD
from raycap.text.template import Outline
from raycap.vlm.generation import search_within_limits
from raycap.vlm.tokenizer import SubwordTokenizer

_SEPARATORS = ",;:.|"
_ENDS_OF_A_GAP = " ,;:.!?。、，"


@dataclass
class Blank:
    """One photo's template, while its gaps are filled from left to right."""

    outline: Outline
    constraints: Sequence[Constraints]
    """For a whole caption, from the strictest to the loosest."""
    max_characters: int | None
    fillings: list[str] = field(default_factory=list)
    has_failed: bool = False

    @property
    def open_gaps(self) -> int:
        return 0 if self.has_failed else len(self.outline.texts) - 1 - len(self.fillings)

    @property
    def text(self) -> str:
        """Up to the first open gap."""
        first, *others = self.outline.texts
        return first + "".join(filling + text for filling, text in zip(self.fillings, others, strict=False))

    @property
    def room(self) -> int | None:
        """For the next gap. Those that are open share what is left."""
        if self.max_characters is None:
            return None
        taken = sum(map(len, [*self.outline.texts, *self.fillings]))
        return (self.max_characters - taken) // max(self.open_gaps, 1)

    @property
    def starts_afresh(self) -> bool:
        """After a trigger word and a comma, the model writes a whole caption of its own."""
        before = self.text.rstrip()
        is_first_gap = not (self.fillings or self.outline.opens_with_values)
        return is_first_gap and (not before or before[-1] in _SEPARATORS)

    @property
    def gap_constraints(self) -> list[Constraints]:
        if self.starts_afresh:
            return list(self.constraints)
        without_phrases = (replace(level, must=(), names=(), openings=()) for level in self.constraints)
        return list(dict.fromkeys(without_phrases))

    def fill(self, written: Generated | None) -> None:
        text = written.text if written else ""
        following = self.outline.texts[len(self.fillings) + 1].strip()
        if following and not self.starts_afresh:
            text = text.lstrip(_ENDS_OF_A_GAP)  # or its first part would be a sign alone
            text = first_part(text, at_a_clause=following[0] not in ".!?。")
        if following:
            text = text.strip(_ENDS_OF_A_GAP)
        if self.text.rstrip().endswith(",") and text.partition(" ")[0].lower() in ARTICLES:
            text = text[0].lower() + text[1:]
        self.fillings.append(text)
        self.has_failed = not WORD.search(text)

    def result(self) -> Generated | None:
        room = self.room
        text = self.text.strip()
        return None if self.has_failed or not text or (room or 0) < 0 else Generated(text, is_cut=False)


def fill_templates(
    decoder: Decoder,
    tokenizer: SubwordTokenizer,
    search: SearchSettings,
    blanks: Sequence[Blank],
    noise: Noise | None = None,
) -> list[Generated | None]:
    """None for a photo whose values leave no room for the model's words."""
    while any(blank.open_gaps for blank in blanks):
        # Photos that go on from equally many tokens can be searched together.
        prefixes_by_length = defaultdict[int, dict[int, Sequence[int]]](dict)
        for photo, blank in enumerate(blanks):
            if blank.open_gaps:
                words = [] if blank.starts_afresh else tokenizer.split(blank.text)
                prefix = tokenizer.encode(words)[:-1] if words else []
                prefixes_by_length[len(prefix)][photo] = prefix

        for prefixes in prefixes_by_length.values():
            going_on = AfterPrefixes(PhotoSubset(decoder, list(prefixes)), list(prefixes.values()))
            group = [blanks[photo] for photo in prefixes]
            constraints, rooms = [blank.gap_constraints for blank in group], [blank.room for blank in group]
            written = search_within_limits(going_on, tokenizer, search, constraints, rooms, noise)
            for blank, text in zip(group, written, strict=True):
                blank.fill(text)
    return [blank.result() for blank in blanks]
