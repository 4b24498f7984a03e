"""The options of `raycap caption` that say what a caption must and must not hold."""

from argparse import Namespace
from typing import Self

from raycap.cli.options import Parser
from raycap.decoding.rules import CaptionRules
from raycap.errors import InputError
from raycap.files import local_path
from raycap.text.forms import WordForms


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


class Constraints(CaptionRules):
    @classmethod
    def read(cls, arguments: Namespace) -> Self | None:
        forms = WordForms.read(local_path(arguments.synonyms)) if arguments.synonyms else WordForms()
        if not (arguments.must or arguments.never or arguments.pattern):
            return None
        if arguments.sample:
            raise InputError("--sample cannot keep to constraints; leave it out.")
        return cls.of(arguments.must, arguments.never, arguments.pattern, forms)
