"""A model's names, and the automata that put those of a photo into its caption."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from raycap.decoding.guide import Guide
from raycap.models.hub import english_words
from raycap.models.settings import BackboneSettings
from raycap.settings import Settings
from raycap.text.forms import WordForms, both_numbers, plurals
from raycap.text.labels import Phrases
from raycap.text.phrases import folded, holds, joined
from raycap.text.style import Style

_PACKAGING = ("bag", "bottle", "box", "can", "carton", "container", "jar", "package", "packet", "tin", "tube")
_HOLDERS = {form for noun in _PACKAGING for form in (noun, *plurals(noun))}
"""The base calls a juice a carton, but that is no second thing: "juice in a green carton"."""


class Verdict(NamedTuple):
    """What a photo shows."""

    names: tuple[str, ...] = ()
    """By `label_key`."""
    kind: Phrases = ()
    """Where it is one of several varieties, but not clearly which."""


class Name(Settings):
    label: str
    """As the user wrote it."""
    phrases: Phrases
    is_plural: bool = False
    """Whether its first phrase is, as "storage tanks"."""
    kind: Phrases = ()
    """What it is one of: ("pear", "pears")."""
    is_opaque: bool = False
    """Whether it means nothing without its kind, as "Conference" does."""
    instead: Phrases = ()
    """What the base calls its photos."""
    is_ordinary: bool = False
    """Whether captions use the word freely, so that no photo is barred from it."""
    needs_photos: bool = False

    @classmethod
    def of(cls, label: str, phrases: Phrases, **more: Any) -> "Name":
        last = phrases[0].rpartition(" ")[2].lower()
        known = english_words() if last.endswith("s") else {}
        is_plural = (one := both_numbers(last, known)[0]) != last and one in known
        return cls(label=label, phrases=phrases, is_plural=is_plural, **more)

    @property
    def said(self) -> Phrases:
        """The ways in which a caption may write it. The first is its wording."""
        if not self.kind or holds(self.phrases[0], self.kind):
            return self.phrases
        with_kind = tuple(joined(self.phrases[0], kind) for kind in self.kind)
        return with_kind if self.is_opaque else self.phrases + with_kind

    def starts(self, style: Style) -> Phrases:
        """The ways to open a caption with it as the subject."""
        said = self.said
        many = {form for own in said for form in WordForms().as_written(own)[1:]} | {
            *self.phrases[: self.is_plural]
        }
        return style.starts(
            tuple(own for own in said if own not in many), tuple(own for own in said if own in many)
        )

    def is_written(self, text: str) -> bool:
        return folded(text) in map(folded, (*self.phrases, *self.said))


class Naming(Settings):
    encoder: BackboneSettings
    """Whose embeddings the tagger reads."""
    names: dict[str, Name]
    """By `label_key`, in the order of the tagger's columns."""
    retired: Phrases = ()
    """The phrases of names that the captioner has learnt, but that no photo is to get."""

    @property
    def wordings(self) -> list[str]:
        return [name.said[0] for name in self.names.values()]

    def offer(self, prompt: str, verdict: Verdict) -> str:
        offered = [self.names[key].phrases[0] for key in verdict.names] or verdict.kind[:1]
        return f"{prompt} Mention: {', '.join(offered)}." if offered else prompt

    def guides(self, verdict: Verdict, style: Style, wanted: Guide) -> list[Guide]:
        """From the strictest on: each serves where those before it accept no caption.

        `wanted` has the user's own constraints, which come first.
        """
        ours = [self.names[key] for key in verdict.names]
        others = (name for key, name in self.names.items() if key not in verdict.names)
        barred = frozenset(phrase for name in others if not name.is_ordinary for phrase in name.phrases)
        barred = barred.union(self.retired)
        names = tuple(name.said for name in ours) or (verdict.kind,) * bool(verdict.kind)
        loose = replace(wanted, names=names, barred=barred)
        strict = replace(loose, sentences=style.sentences)
        if len(names) == 1:
            in_its_place = {word for name in ours for word in (*name.phrases, *name.kind, *name.instead)}
            openings = ours[0].starts(style) if ours else style.starts(verdict.kind[:1], verdict.kind[1:])
            strict = replace(strict, openings=openings, barred=barred | in_its_place - _HOLDERS)
        return list(dict.fromkeys([strict, loose, replace(loose, barred=frozenset())]))

    def settled(self, verdict: Verdict, tags: Iterable[Phrases], wanted: Guide) -> tuple[Verdict, Guide]:
        """A tag or a required phrase that is a name takes the place of the tagger's. Others are required."""
        asked, given = dict.fromkeys([*wanted.must, *tags]), []
        for phrases in list(asked):
            if key := next((key for key, name in self.names.items() if name.is_written(phrases[0])), None):
                given.append(key)
                del asked[phrases]
        kept = tuple(key for key in verdict.names if not holds(self.names[key].said[0], wanted.never))
        verdict = Verdict(kept, () if holds(" ".join(verdict.kind), wanted.never) else verdict.kind)
        if given or wanted.words:  # a pattern leaves no place for a name that it does not have
            verdict = Verdict(tuple(dict.fromkeys(given)))
        return verdict, replace(wanted, must=tuple(asked))
