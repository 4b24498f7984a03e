"""The docs' commands use options that exist, and their links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from raycap.cli import build_parser
from raycap.files import read_yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND = re.compile(r"(?:raycap|python jobs/(\w+)\.py) (.*)")
OWN_OPTIONS = ("--trials", "--parallel", "--seeds")


def commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in block.replace("\\\n", " ").splitlines():
                if found := COMMAND.match(line.rpartition(" -- ")[2]):
                    yield [*filter(None, [found[1]]), *shlex.split(found[2], comments=True)]


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_a_command_parses(words):
    if words[0] in ("sweep", "table"):
        rest = re.sub(rf"({'|'.join(OWN_OPTIONS)}) \d+", "", shlex.join(words[2:]))
        words = [read_yaml(ROOT / words[1])["job"], *shlex.split(rest)]
    assert build_parser().parse_args(words).run


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.is_file()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
