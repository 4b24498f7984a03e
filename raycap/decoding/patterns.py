"""Regular expressions whose letters are words.

    a (dog | black cat) .{0,3} [on under] [^ a the]+ .*

`.` is any word, `[...]` one of the listed words and `[^...]` any other. `*`, `+`, `?`, `{n}`, `{m,}` and
`{m,n}` repeat what stands before them. A pattern matches the whole caption.
"""

import re

from raycap.decoding.automata import Automaton, limited_work
from raycap.decoding.constraints import gap, one_of, phrase, repeat, sequence
from raycap.errors import InputError
from raycap.text.tokenizer import tokenize

MAX_DEPTH = 20
MAX_REPEATS = 100
_SYMBOL = re.compile(r"\{[^{}]*\}|\[\^|[().|*+?\[\]{}]|[^\s().|*+?\[\]{}]+")
_COUNT = re.compile(r"\{\s*(\d{1,9})\s*(?:(,)\s*(\d{1,9})?\s*)?\}")
_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


def pattern(text: str) -> Automaton:
    parser = _Parser(text)
    with limited_work(text):
        automaton = parser.alternatives(depth=0)
    if parser.symbol:
        raise parser.error("this closes nothing; remove it")
    return automaton


class _Parser:
    def __init__(self, text: str) -> None:
        self.text, self.symbols = text, _SYMBOL.finditer(text)
        self.advance()

    def advance(self) -> None:
        found = next(self.symbols, None)
        self.symbol, self.place = (found[0], found.start()) if found else ("", len(self.text))

    def take(self, symbol: str) -> bool:
        if taken := self.symbol == symbol:
            self.advance()
        return taken

    def error(self, problem: str) -> InputError:
        return InputError(f"Pattern {self.text!r}, character {self.place + 1}: {problem}.")

    def alternatives(self, depth: int) -> Automaton:
        if depth > MAX_DEPTH:
            raise self.error(f"brackets nest over {MAX_DEPTH} deep; flatten the pattern")
        options = []
        while True:
            parts = []
            while self.symbol not in ("", "|", ")"):
                parts.append(self.repeats(self.atom(depth)))
            options.append(sequence(*parts))
            if not self.take("|"):
                return one_of(*options)

    def atom(self, depth: int) -> Automaton:
        if self.take("."):
            return gap(1, 1)
        if self.take("("):
            inner = self.alternatives(depth + 1)
            if not self.take(")"):
                raise self.error("a bracket is still open; add ')'")
            return inner
        negated = self.symbol == "[^"
        if not (self.take("[") or self.take("[^")):
            return self.word("expected a word, '.', '(' or '['")
        listed = []
        while not self.take("]"):
            if len(tokenize(self.symbol)) > 1:
                raise self.error(f"{self.symbol} is more than one token; put it in round brackets")
            listed.append(self.word("expected a word or ']'"))
        return gap(1, 1) & ~one_of(*listed) if negated else one_of(*listed)

    def word(self, otherwise: str) -> Automaton:
        if not tokenize(self.symbol) or self.symbol[0] in "()*+[]{}^":
            raise self.error(otherwise)
        automaton = phrase(self.symbol)
        self.advance()
        return automaton

    def repeats(self, part: Automaton) -> Automaton:
        if self.symbol in _REPEATS:
            fewest, most = _REPEATS[self.symbol]
        elif count := _COUNT.fullmatch(self.symbol):
            fewest = int(count[1])
            most = int(count[3]) if count[3] else None if count[2] else fewest
            if not fewest <= (fewest if most is None else most) <= MAX_REPEATS:
                raise self.error(f"give counts in rising order, up to {MAX_REPEATS}")
        else:
            return part
        self.advance()
        return repeat(part, fewest, most)
