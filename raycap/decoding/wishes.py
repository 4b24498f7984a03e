"""The options of `raycap caption` that say what a caption must and must not hold."""

from argparse import Namespace
from dataclasses import dataclass

from raycap.cli.options import Parser
from raycap.decoding.automata import Automaton
from raycap.decoding.constraints import contains, gap, never
from raycap.decoding.patterns import pattern
from raycap.errors import InputError
from raycap.files import local_path
from raycap.text.forms import WordForms
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Vocabulary


def add_constraint_options(parser: Parser) -> None:
    group = parser.add_argument_group("constraints", "A phrase stands for its plural and its synonyms too.")
    group.add_argument(
        "--must", action="append", default=[], metavar="PHRASE", help="Mention this. May be repeated."
    )
    group.add_argument(
        "--never", action="append", default=[], metavar="PHRASE", help="Avoid this. May be repeated."
    )
    group.add_argument(
        "--pattern", help="A regular expression over words for the whole caption: 'two .* (dogs|cats) .*'"
    )
    group.add_argument("--synonyms", metavar="FILE", help="A group of synonyms on each line: couch, sofa")


@dataclass(frozen=True)
class Constraints:
    automaton: Automaton
    required: dict[str, list[str]]
    """Each `--must` phrase, with its forms."""

    @classmethod
    def read(cls, arguments: Namespace) -> "Constraints | None":
        forms = WordForms.read(local_path(arguments.synonyms)) if arguments.synonyms else WordForms()
        if not (arguments.must or arguments.never or arguments.pattern):
            return None
        if arguments.sample:
            raise InputError("--sample cannot keep to constraints; leave it out.")
        required = {text: forms.of(text) for text in arguments.must}
        automaton = pattern(arguments.pattern) if arguments.pattern else gap()
        for alternatives in required.values():
            automaton &= contains(*alternatives)
        return cls(
            automaton & never(*(form for text in arguments.never for form in forms.of(text))), required
        )

    def within(self, vocabulary: Vocabulary, max_words: int) -> Automaton:
        """The automaton, once it is sure that this model can satisfy it."""
        from raycap.decoding.tables import fewest_words

        def sayable(form: str) -> bool:
            return all(word in vocabulary for word in tokenize(form))

        if unknown := [repr(text) for text, forms in self.required.items() if not any(map(sayable, forms))]:
            raise InputError(
                f"The model's vocabulary lacks {', '.join(unknown)}; give other words, or --synonyms."
            )
        shortest = fewest_words(self.automaton, vocabulary)
        if shortest is None:
            raise InputError(
                "The constraints cannot be satisfied: they contradict each other, or need a word that the "
                "model lacks; drop one."
            )
        if shortest > max_words:
            raise InputError(
                f"The constraints cannot be satisfied: they need {shortest} words, and the model writes at "
                f"most {max_words}; drop one."
            )
        return self.automaton
