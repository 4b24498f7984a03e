"""The docs' commands use options that exist, and their links lead somewhere."""

import dataclasses
import inspect
import re
import shlex
from pathlib import Path

import pytest

from raycap.cli import build_parser
from raycap.files import read_yaml
from raycap.papers import pretrain
from tests import local, tiny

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


def test_the_new_term_of_the_architecture_page_trains(tmp_path, monkeypatch):
    term, line = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    source, changed = re.subn(
        r"xe = xe_stage\(.*\n", rf"\g<0>    {line}", inspect.getsource(pretrain.pretrain)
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
