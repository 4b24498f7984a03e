"""The docs' links and options exist, and their example for contributors works."""

import dataclasses
import fnmatch
import inspect
import re
from pathlib import Path

import pytest

from raycap.cli import build_parser
from raycap.papers import pretrain
from tests import local, tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_file_that_the_architecture_page_names_exists():
    named = set(re.findall(r"`([\w/]+\.py)`", (ROOT / "docs/architecture.md").read_text()))
    missing = [name for name in named if not ((ROOT / "raycap" / name).is_file() or (ROOT / name).is_file())]
    assert len(named) > 30 and missing == []


def test_every_option_that_a_page_names_exists():
    (commands,) = build_parser()._subparsers._group_actions
    commands.choices["train"].parse_known_args(["--an-option-of-neither-recipe"])  # adds those of both
    known = {name for parser in commands.choices.values() for name in parser._option_string_actions}
    known |= {"--trials", "--parallel", "--seeds"}  # of a sweep or a table, which read their file first
    for page in PAGES:
        prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
        named = set(re.findall(r"(?<=[` ])--[a-z][\w.-]*[\w*]\*?", prose)) - {"--only"}
        assert {name for name in named if not fnmatch.filter(known, name)} == set(), page.name


def test_the_new_term_of_the_architecture_page_trains(tmp_path, monkeypatch):
    term, line = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    source, changed = re.subn(
        r"xe = replace\(xe_stage\(.*\n", rf"\g<0>    {line}", inspect.getsource(pretrain.pretrain)
    )
    names = vars(pretrain) | {"replace": dataclasses.replace}
    exec(term + source, names)
    monkeypatch.setattr(pretrain, "pretrain", names["pretrain"])
    options = {
        name: value for name, value in tiny.OPTIONS.items() if name.startswith(("pre", "back", "capt"))
    }
    result = local.run(
        "pretrain", options | {"max_images": 24, "xe.steps": 2, "scst.steps": 1}, tmp_path / "run"
    )
    terms = next(event.terms for event in result.events if "entropy" in getattr(event, "terms", ()))
    assert changed == 1 and terms["loss"] == pytest.approx(
        (terms["cross_entropy"] - 0.1 * terms["entropy"]) / 2
    )
