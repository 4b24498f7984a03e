"""A word automaton, spelt in a tokenizer's pieces.

A state is a pair: the word automaton's state, and how far the present word has come. A word counts once
a space, a punctuation mark or the caption's end closes it, so "pugnacious" is no "pug". Every way to
spell a named word is followed, so a search cannot slip a forbidden word through in odd pieces.

Text keeps to a plain form, in which it is known where `tokenize` will cut: words of letters and digits
with single hyphens, perhaps an "'s", perhaps one punctuation mark; and the named words, whatever they hold.
"""

import re
from enum import Enum, IntEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raycap.decoding.automata import Automaton
from raycap.errors import InputError
from raycap.text.pieces import Pieces
from raycap.text.tokenizer import detokenize, tokenize

MAX_EDGES = 5_000_000
_PUNCTUATION = frozenset(".,;:!?")
_MARKS = frozenset({*_PUNCTUATION, "-", "'", "'s", "s", ""})
_CUT_IN_TWO = ("cannot", "gimme", "gonna", "gotta", "lemme", "wanna")
_OTHER = None  # a word that the automaton does not name
Words = tuple[str | None, ...]


class Kind(IntEnum):
    """Of the pieces that can be no part of a named word. All of one kind share an edge."""

    STARTS_WORD = 0
    CONTINUES_WORD = 1
    NOT_ALLOWED = 2


class _Place(Enum):
    """Where the text is, once it is sure that the present word is not a named one."""

    BETWEEN_WORDS = 0
    IN_WORD = 1
    AFTER_HYPHEN = 2
    AFTER_APOSTROPHE = 3
    AFTER_POSSESSIVE = 4
    AFTER_PUNCTUATION = 5


_Node = _Place | bytes
"""Or else the present word so far, in lower case, while it may still become a named one."""
_Move = tuple[_Node, Words] | None
"""The next node, and the words that are closed on the way. None if the text may not go on so."""


class Spelt(NamedTuple):
    """The last state is a dead end."""

    pieces: list[int]
    targets: NDArray[np.int64]
    """(states, 2 + pieces): for a piece that starts a word, one that continues it, and each named one."""
    accepting: NDArray[np.bool_]
    beam: NDArray[np.int64]
    """(states,). States share a beam unless one is further into the tokenizer's spelling of a named word."""


@lru_cache(maxsize=4)
def kinds(codec: Pieces) -> NDArray[np.int64]:
    """(vocab,)."""

    def kind(content: bytes) -> Kind:
        if not _is_letters(content.removeprefix(b" ").decode(errors="replace")):
            return Kind.NOT_ALLOWED
        return Kind.STARTS_WORD if content.startswith(b" ") else Kind.CONTINUES_WORD

    return np.array([kind(content) for content in codec.contents], np.int64)


def spelt(automaton: Automaton, codec: Pieces) -> Spelt:
    speller = _speller(frozenset(automaton.columns), codec)
    nodes, columns = speller.next_node.shape
    if automaton.states * nodes * columns > MAX_EDGES:
        raise InputError("The constraints name too many words to spell in pieces; name fewer.")

    def after(words: Words) -> list[int]:
        states = list(range(automaton.states))
        for word in words:
            states = [automaton.after(state, word) for state in states]
        return states

    reached = np.array([after(words) for words in speller.closings]).T  # (word states, closings)
    dead = automaton.states * nodes
    targets = np.where(speller.next_node < 0, dead, reached[:, speller.closed] * nodes + speller.next_node)
    if_it_ended = reached[:, speller.closed_by_end]  # (word states, nodes)
    accepting = np.array(automaton.accepting)[if_it_ended] & speller.is_word

    # Half a word gets a beam of its own only if the whole word would do what no other word does.
    beam = np.where(speller.is_word, if_it_ended, np.arange(automaton.states)[:, None])
    accepts_later = _may_accept(automaton)
    for state in range(automaton.states):
        for word, path in speller.spellings:
            target = automaton.after(state, word)
            if target != automaton.after(state, _OTHER) and accepts_later[target]:
                for depth, node in enumerate(path[:-1], start=1):
                    beam[state, node] = depth * automaton.states + state
    return Spelt(
        speller.pieces,
        np.vstack([targets.reshape(dead, columns), np.full(columns, dead)]),
        np.append(accepting.flatten(), False),
        np.append(np.unique(beam, return_inverse=True)[1].flatten(), 0),
    )


def _may_accept(automaton: Automaton) -> NDArray[np.bool_]:
    table, alive = np.array(automaton.table), np.array(automaton.accepting)
    while (more := alive[table].any(axis=1) & ~alive).any():
        alive |= more
    return alive


@lru_cache(maxsize=256)
def _speller(words: frozenset[str], codec: Pieces) -> "_Speller":
    return _Speller(words, codec)


class _Speller:
    """The moves between nodes. They depend on the named words alone, and not on the automaton."""

    def __init__(self, words: frozenset[str], codec: Pieces) -> None:
        written = {word: detokenize([word]).lower().encode() for word in sorted({*words, *_CUT_IN_TWO})}
        self.starts = {text[:length] for text in written.values() for length in range(1, len(text) + 1)}
        inside = {start[place:] for start in self.starts for place in range(len(start))}
        inside |= {mark.encode() for mark in _MARKS}
        contents = [*inside, *(b" " + start for start in self.starts), b" "]
        self.pieces = sorted(piece for content in contents for piece in _by_content(codec).get(content, ()))

        nodes: list[_Node] = [*_Place, *sorted(self.starts)]
        number = {node: index for index, node in enumerate(nodes)}
        unnamed = b"q" * (1 + max(map(len, self.starts)))
        edges = [b" " + unnamed, unnamed, *(_lower(codec.contents[piece]) for piece in self.pieces)]
        by_edge = {edge: [self._move(node, edge) for node in nodes] for edge in set(edges)}
        moves = list(zip(*(by_edge[edge] for edge in edges), strict=True))
        endings = [self._close(node, at_end=True) for node in nodes]

        inner = (move[1] for row in moves for move in row if move)
        closings = dict.fromkeys([(), *filter(None, endings), *inner])
        self.closings = list(closings)
        closing = {own: index for index, own in enumerate(self.closings)}
        self.next_node = np.array([[number[move[0]] if move else -1 for move in row] for row in moves])
        self.closed = np.array([[closing[move[1]] if move else 0 for move in row] for row in moves])
        self.closed_by_end = np.array([closing[own or ()] for own in endings])
        self.is_word = np.array([own is not None for own in endings])

        self.spellings: list[tuple[str, list[int]]] = []
        for word in sorted(words):
            text = written[word].decode()
            for form in dict.fromkeys([text, text.capitalize()]):
                contents = [_lower(codec.contents[piece]) for piece in codec.spelling(form)]
                so_far = (b"".join(contents[:count]).strip() for count in range(1, len(contents) + 1))
                self.spellings.append((word, [number[start] for start in so_far if start in number]))

    def _move(self, node: _Node, content: bytes) -> _Move:
        if not content.startswith(b" "):
            return self._continue(node, content)
        closed = self._close(node, at_end=False)
        if closed is None or content == b" ":
            return None if closed is None else (_Place.BETWEEN_WORDS, closed)
        move = self._continue(_Place.BETWEEN_WORDS, content[1:])
        return move and (move[0], closed + move[1])

    def _close(self, node: _Node, at_end: bool) -> Words | None:
        """The words that count if a space or the caption's end comes next. None if neither may."""
        if isinstance(node, _Place):
            if node in (_Place.AFTER_HYPHEN, _Place.AFTER_APOSTROPHE):
                return None
            return (_OTHER,) if node is _Place.IN_WORD else ()
        text = node.decode(errors="replace")
        if "\ufffd" in text or not text[0].isalnum():
            return None
        return tuple(tokenize(text) if at_end else tokenize(f"{text} x")[:-1])

    def _continue(self, node: _Node, content: bytes) -> _Move:
        """A piece with no space in it."""
        word_so_far = b"" if node is _Place.BETWEEN_WORDS else node
        if isinstance(word_so_far, bytes) and word_so_far + content in self.starts:
            return word_so_far + content, ()
        text = content.decode(errors="replace")
        if isinstance(node, bytes):
            return self._leave(node.decode(errors="replace"), text)
        if text == "s" and node is _Place.AFTER_APOSTROPHE:
            return _Place.AFTER_POSSESSIVE, ("'s",)
        if _is_letters(text):
            in_word = node in (_Place.BETWEEN_WORDS, _Place.IN_WORD, _Place.AFTER_HYPHEN)
            return (_Place.IN_WORD, ()) if in_word else None
        if node is _Place.AFTER_POSSESSIVE and text in _PUNCTUATION:
            return _Place.AFTER_PUNCTUATION, ()
        return _after_word(text, (_OTHER,)) if node is _Place.IN_WORD else None

    def _leave(self, word: str, text: str) -> _Move:
        """From the start of a named word, by a piece that does not go on with it."""
        is_plain = all(map(_is_letters, word.split("-")))
        if _is_letters(text):
            is_word = is_plain or all(map(_is_letters, (word + text).split("-")))
            return (_Place.IN_WORD, ()) if is_word else None
        if not is_plain:
            return None
        if text not in _PUNCTUATION:
            return _after_word(text, tuple(tokenize(word)))
        words = tokenize(word + text)  # "st." keeps its full stop, and "a." does unless it comes last
        return _after_word(text, tuple(words)) if words == tokenize(f"{word}{text} x")[:-1] else None


def _after_word(text: str, closed: Words) -> _Move:
    if text in _PUNCTUATION:
        return _Place.AFTER_PUNCTUATION, closed
    moves: dict[str, _Move] = {
        "-": (_Place.AFTER_HYPHEN, ()),
        "'": (_Place.AFTER_APOSTROPHE, closed),
        "'s": (_Place.AFTER_POSSESSIVE, (*closed, "'s")),
    }
    return moves.get(text)


@lru_cache(maxsize=1 << 12)
def _is_letters(text: str) -> bool:
    """Whether it only lengthens a word."""
    if text.isascii():
        return bool(re.fullmatch(r"[a-zA-Z0-9]+", text))
    return text.isalpha() and tokenize(f"x{text}x") == [f"x{text}x".lower()]


def _lower(content: bytes) -> bytes:
    return content.decode(errors="surrogateescape").lower().encode(errors="surrogateescape")


@lru_cache(maxsize=4)
def _by_content(codec: Pieces) -> dict[bytes, list[int]]:
    pieces: dict[bytes, list[int]] = {}
    for piece, content in enumerate(codec.contents):
        if content:
            pieces.setdefault(_lower(content), []).append(piece)
    return pieces
