"""A model behind a server, in the place of a base and its adapter.

1. The tagger predicts a photo's names and attributes, as it does for a base.
2. Those, the photo's facts, and the user's captions of similar photos go into the prompt.
3. No search can guide a server, so the constraints check its answer instead.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, zip_longest
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from raycap.data.images import UnreadableImageError, shrunk
from raycap.data.record import Record
from raycap.decoding.caption_constraints import UNCONSTRAINED, Constraints
from raycap.decoding.form import CaptionForm
from raycap.locations import Location
from raycap.models.generation import UNREADABLE_FIX, Caption, CaptionStream, Generated, open_photo
from raycap.server.chat import Example, NoCaptionError, Question, as_data_url, checked_caption
from raycap.server.client import ChatClient
from raycap.server.concurrency import side_by_side
from raycap.server.faults import quoted
from raycap.server.settings import EXAMPLES_IN_A_REQUEST
from raycap.tagging.attributes import AttributeTagger
from raycap.tagging.names import NO_NAME, Prediction
from raycap.tagging.tagger import Tagger
from raycap.text.facts import Values
from raycap.text.labels import Phrases
from raycap.text.template import FREE, NAME, parse_template
from raycap.vlm.config import VlmConfig
from raycap.vlm.served_examples import NO_EXAMPLES, ExampleCaptions
from raycap.vlm.settings import DEFAULT_PROMPT
from raycap.vlm.templates import Blank

_IN_THE_STYLE_OF_THE_EXAMPLES = "Write the caption of this photo, in the same style as the other captions."
"""In place of the default prompt, whose one short sentence may not be the user's style."""
_SIDE_OF_AN_EXAMPLE = 512
"""In pixels. Most servers charge by the picture's size."""
_GAP = "___"
_FIX = "another model, or ask for less"


class ServedPhoto(NamedTuple):
    name: str
    source: Location | Record
    tags: tuple[Phrases, ...] = ()
    facts: Values = ()


@dataclass(frozen=True, eq=False)
class ServedModel:
    config: VlmConfig
    """The prompt, the names, the facts, the form, the template and the limit. Its base is not loaded."""
    client: ChatClient
    embed: Callable[[ServedPhoto, Image.Image], Tensor] | None = None
    """Gives SigLIP's embedding, which the taggers and the examples need."""
    examples: ExampleCaptions = NO_EXAMPLES
    tagger: Tagger | None = None
    attribute_tagger: AttributeTagger | None = None
    asked: Constraints = UNCONSTRAINED
    """What the user wants of every caption."""
    pattern: str | None = None
    """That of `asked`, as the user typed it."""
    _pictures: dict[str, str] = field(default_factory=dict)
    """Of the examples, by key, so that each is decoded once."""

    def caption_each(self, photos: Iterable[ServedPhoto]) -> CaptionStream:
        """An answer for each photo, in their order. The next ones are prepared while the server works."""
        return side_by_side(map(self._task, photos), self.client.settings.server_requests)

    # In the caller's thread

    @torch.no_grad()
    def _task(self, photo: ServedPhoto) -> Callable[[], Caption]:
        try:
            picture = open_photo(photo.source)
        except UnreadableImageError as error:
            return partial(Caption, photo.name, problem=str(error), fix=UNREADABLE_FIX)

        prediction, examples = NO_NAME, []
        embedding = self.embed(photo, picture) if self.embed else None
        if embedding is not None:
            photo = photo._replace(facts=self._with_attributes(photo.facts, embedding))
            if self.tagger and self.config.naming:
                (prediction,) = self.tagger.predict(embedding[None], self.config.naming)

        prediction, constraints = self._constraints(prediction, photo.tags, photo.facts)
        if embedding is not None and self.examples.photos:
            names = tuple(chain(*constraints.names, *photo.tags))
            examples = self.examples.nearest(embedding, names, EXAMPLES_IN_A_REQUEST)
        return partial(self._caption, photo, as_data_url(picture), examples, prediction, constraints)

    def _with_attributes(self, facts: Values, embedding: Tensor) -> Values:
        if not self.attribute_tagger:
            return facts
        (seen,) = self.attribute_tagger.read(embedding[None], self.config.facts.attributes)
        cells = zip_longest(self.config.facts.columns, facts, fillvalue="")
        return tuple(cell or seen.get(column, "") for column, cell in cells)

    def _constraints(
        self, prediction: Prediction, tags: Iterable[Phrases], facts: Values
    ) -> tuple[Prediction, Constraints]:
        """The prediction comes back as the user's tags overrule it. The model chooses a name's place."""
        config = self.config
        if config.naming:
            naming = config.naming.model_copy(update={"is_subject": False})
            prediction, with_tags = naming.overruled(prediction, tags, self.asked)
            constraints = naming.constraints(prediction, (), with_tags)[0]
        else:
            constraints = self.asked.requiring(tags)
        return prediction, replace(
            constraints.requiring(config.facts.required(facts)),
            barred=constraints.barred | config.facts.barred(facts),
            form=self._form.allowing(facts),
            max_characters=config.max_characters,
        )

    @cached_property
    def _form(self) -> CaptionForm:
        """A second "in a" is no loop, whatever the user's captions have, and not worth a second request."""
        longest_repeat = max(self.config.form.longest_repeat, CaptionForm().longest_repeat)
        return self.config.form.model_copy(update={"longest_repeat": longest_repeat})

    # In a thread of its own

    def _caption(
        self,
        photo: ServedPhoto,
        picture: str,
        similar: list[Record],
        prediction: Prediction,
        constraints: Constraints,
    ) -> Caption:
        config = self.config
        examples = [self._example(record, rank) for rank, record in enumerate(similar)]
        question = Question(self._prompt(photo.facts), picture, examples[::-1])
        try:
            if config.template in (None, FREE):
                text = self._answer(question, constraints)
            else:
                text = self._filled_template(question, photo.facts, prediction, constraints)
        except NoCaptionError as error:
            return Caption(photo.name, problem=str(error), fix=_FIX)

        values = dict(zip(config.facts.columns, photo.facts, strict=False))
        attributes = {column: values.get(column, "") for column in config.facts.attributes}
        return Caption(photo.name, text, names=config.names_in(text), attributes=attributes)

    def _example(self, photo: Record, rank: int) -> Example:
        """Its instruction is what the photo would get, so it shows what becomes of names and facts."""
        names = tuple(self.examples.names[key] for key in photo.labels)
        required = Constraints(must=self.config.facts.required(photo.facts), names=names)
        has_its_picture = rank < self.client.settings.server_pictures - 1
        picture = self._picture_of(photo) if has_its_picture else None
        return Example(self._instruction(self._prompt(photo.facts), required), photo.captions[0], picture)

    def _picture_of(self, example: Record) -> str:
        if example.key not in self._pictures:
            self._pictures[example.key] = as_data_url(shrunk(example.open(), _SIDE_OF_AN_EXAMPLE))
        return self._pictures[example.key]

    def _prompt(self, facts: Values) -> str:
        prompt = self.config.base.prompt
        if prompt == DEFAULT_PROMPT and self.examples.photos:
            prompt = _IN_THE_STYLE_OF_THE_EXAMPLES
        return self.config.facts.filled(prompt, facts)

    def _instruction(self, prompt: str, constraints: Constraints) -> str:
        """The other names are not listed: they may be thousands, and would only be put into its head."""
        sentences = [prompt]
        if required := constraints.names + constraints.must:
            sentences.append(f"Use the exact words {quoted(phrases[0] for phrases in required)}.")
        if constraints.never:
            sentences.append(f"Do not use the words {quoted(constraints.never)}.")
        if constraints.pattern:
            sentences.append(f"Its words, without punctuation, must match the pattern `{self.pattern}`.")
        if constraints.max_characters:
            sentences.append(f"Write at most {constraints.max_characters} characters.")
        return " ".join(sentences)

    def _answer(
        self, question: Question, constraints: Constraints, trimmed: Callable[[str], str] = str
    ) -> str:
        instruction = self._instruction(question.instruction, constraints)
        return checked_caption(self.client, question._replace(instruction=instruction), constraints, trimmed)

    def _filled_template(
        self, question: Question, facts: Values, prediction: Prediction, constraints: Constraints
    ) -> str:
        """Each gap takes a request. The caption is put together here, so it always has the form."""
        config = self.config
        assert config.template
        wordings = [config.names[key][0] for key in prediction.names] or prediction.kind[:1]
        values = {NAME: ", ".join(wordings)} | config.facts.worded(facts)
        blank = Blank(parse_template(config.template).outline(values), [constraints], config.max_characters)

        while blank.open_gaps and (blank.room is None or blank.room > 0):
            of_the_gap = replace(blank.gap_constraints[0], max_characters=blank.room)
            if blank.starts_afresh:
                text = self._answer(question, of_the_gap)
            else:
                before, after = blank.text, blank.outline.texts[len(blank.fillings) + 1]
                instruction = (
                    f"{question.instruction} It reads: {before}{_GAP}{after}\n"
                    f"Answer only with the words that belong in place of {_GAP}."
                )
                trimmed = partial(_between, before.strip(), after.strip())
                text = self._answer(question._replace(instruction=instruction), of_the_gap, trimmed)
            blank.fill(Generated(text, is_cut=False))

        result = None if blank.open_gaps else blank.result()
        if result is None:
            raise NoCaptionError("its values leave no caption within the template and the limit")
        return result.text


def _between(before: str, after: str, answer: str) -> str:
    """Models often answer with the whole caption, and not with the gap's words alone."""
    if answer.lower().startswith(before.lower()):
        answer = answer[len(before) :]
    return answer.strip().removesuffix(after).strip()
