"""Every command of the manual, page by page in one home, with tiny networks and without Ray."""

import csv
import json
import re
import runpy
import shlex
import shutil
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import pytest
from PIL import Image

from raycap.cli import build_parser, main
from raycap.data.results import read_results, rows_of_page
from raycap.engine.request import setting_fields
from raycap.files import read_yaml
from raycap.models.folder import read_config
from raycap.papers import jobs as paper_jobs
from raycap.sweeps.space import Space
from raycap.train import make_job, settings_class
from raycap.vlm.settings import DEFAULT_BASE
from tests import local, mirror, tiny, tiny_bases, tiny_ps3
from tests.jobs.harness import options
from tests.vlm.test_gguf import RECORDER

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
pytestmark = pytest.mark.slow
ELSEWHERE = {
    "pip install": "tests/runs/test_wheel.py",
    "make ": ".ci/run",
    "ray get-auth-token": "tests/jobs/test_cluster.py",
    "ray start": "tests/jobs/test_cluster.py",
    "ray up": "tests/cluster/test_aws.py",
    "aws cloudformation": "tests/cluster/test_aws.py",
    "raycap doctor": "tests/cluster/test_one_cluster.py",
    "export MLFLOW_TRACKING_URI": "tests/jobs/test_cluster.py",
    "mlflow models serve": "tests/cli/test_inference.py",
}
"""Commands that need a cluster or a server, and where their like is run."""
STEPS = {
    f"{stage}.steps": 2 for stage in ("xe", "ps3", "scst", "picks", "damsm", "gan", "turbo", "predictor")
}


def write_home(home):
    archive = tiny.write_archive(home / ".archive")
    folders = {"photos": "captioned", "test-photos": "captioned", "labelled": "labelled"}
    folders |= dict.fromkeys(("archive", "objects", "flowers", "bucket/archive"), "bare")
    for name, source in folders.items():
        shutil.copytree(archive / source, home / name)
    shutil.copytree(archive / "bare", home / "more/okapi")
    shutil.copy(min((archive / "bare").iterdir()), home / "photo.jpg")
    rows = [f"{file.name},Ada,1900,A tile by Ada.\n" for file in (home / "objects").iterdir()]
    (home / "objects/objects.csv").write_text("".join(["image,maker,year,caption\n", *rows]))
    (home / "species.txt").write_text("zebra\nlynx\n")
    (home / "convert_hf_to_gguf.py").write_text(RECORDER)
    (home / "bucket/raycap").mkdir()
    (home / "bucket/raycap/data").symlink_to(home / "raycap/data")
    tiny.write_coco(home / "coco", train=24, val=6)
    tiny_bases.write_pipeline(home / "sd-turbo")
    return tiny_bases.write_base(home / "base"), tiny_bases.write_tagger(home / "tagger")


def use_tiny_networks(patch, base, tagger, vectors):
    def made_tiny(request, of_class, networks):
        values = networks | STEPS | {"preset": "smoke", "precision": "float32", "max_images": 32}
        values |= {"search.max_words": 14, "picks.rounds": 1, "picks.samples": 3, "max_validation": 256}
        known = dict(setting_fields(of_class))
        values = {name: value for name, value in values.items() if name in known}
        return replace(request, options=values | request.options)

    def train_job(request, say):
        has_base = str(request.options.get("base", base)).lower() != "none"
        networks = {"base": base, "tagger": tagger} if has_base else tiny.OPTIONS
        return make_job(made_tiny(request, settings_class(has_base), networks), say)

    def paper_job(name, request, say, real=paper_jobs._make_job):
        networks = tiny.OPTIONS | ({"captioner.vectors": vectors} if name == "ps3" else {})
        return real(name, made_tiny(request, paper_jobs.SETTINGS[name], networks), say)

    patch.setattr("raycap.cli.jobs.make_job", train_job)
    patch.setattr(paper_jobs, "_make_job", paper_job)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """It has the README's run."""
    home = tmp_path_factory.mktemp("home")
    networks = *write_home(home), str(tiny_ps3.write_vectors(home / "vectors.txt"))
    with pytest.MonkeyPatch.context() as patch, mirror.serving(patch) as server:
        local.without_ray(patch)
        use_tiny_networks(patch, *networks)
        patch.setattr("raycap.cli.experiments._run", main)
        mirror.serve_coco(server, tmp_path_factory.mktemp("coco"), patch)
        mirror.serve_groceries(server, patch)
        mirror.serve_open_images(server)
        for name in ("COCO", "GROCERY", "LABEL", "PHOTO"):
            patch.setattr(f"raycap.downloads.{name}_SOURCE", f"http://127.0.0.1:{server.server_port}")
        for name in ("HOME", "LLAMA_CPP"):
            patch.setenv(name, str(home))
        patch.setenv("RAYCAP_HOME", str(home / "raycap"))
        patch.chdir(home)
        run_page(PAGES[0], home)
        yield home


@pytest.fixture
def isolated():
    """These tests share their home."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def run_page(page, home):
    stand_ins = {"s3://NAME": home / "bucket", "s3://bucket": home / "bucket", "~": home}
    stand_ins |= {DEFAULT_BASE: home / "base", "stabilityai/sd-turbo": home / "sd-turbo"}
    stand_ins |= {name: f"{ROOT / name}/" for name in ("tables/", "tune_spaces/")}
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        line = re.sub(r"python jobs/(\w+)\.py", r"raycap \1", re.sub("^ray job submit.* -- ", "", line))
        if line.startswith(tuple(ELSEWHERE)):
            if line.startswith("raycap "):
                assert build_parser().parse_args(shlex.split(line)[1:]).run
            continue
        for old, new in stand_ins.items():
            line = line.replace(old, str(new))
        program, *words = shlex.split(line, comments=True)
        if program == "python":  # a benchmark, which takes its real networks many minutes
            assert (ROOT / words[0]).is_file()
            continue
        assert program == "raycap", line
        if words[0] == "choose":
            words.insert(1, f"--tagger={home / 'tagger'}")
        main([*words, *MORE.get(words[0], ())])
        if words[-1].endswith(".html"):
            answer(home / words[-1], home / "Downloads")


MORE = {"score": ["--no-java"], "compare": ["--resamples=10"]}
MORE["prepare"] = options(
    {name: value for name, value in tiny.OPTIONS.items() if name[:4] in ("back", "judg")}
)


ANSWER = "A shape on a plain ground."


def answer(page, downloads):
    """Correct every caption and save, as the page's button would. The page itself is tested in a browser."""
    settings = json.loads(re.search(r'id="raycap-settings">(.*?)</script>', page.read_text())[1])
    downloads.mkdir(exist_ok=True)
    with (downloads / settings["table"]).open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "caption", "key", "verdict", "sample"])
        for row in rows_of_page(page).value:
            table.writerow([row["image_id"], ANSWER, row["key"], "corrected", settings["sample"]])


def test_the_readme_leads_to_captions(home):
    assert len(read_results(home / "captions.csv")) == len(read_results(home / "all.csv")) == 6
    assert read_config(home / "runs/first").prior.captions == (ANSWER,)
    assert (home / "runs/turbo/model").is_dir() and (home / "runs/ps3/model").is_dir()


def test_the_guide_leads_from_the_download_to_sidecars(home):
    run_page(ROOT / "docs/guide.md", home)
    assert read_config(home / "runs/fruit").prior.captions == (ANSWER,)
    assert list(home.glob("runs/fruit/evaluations/*/report.html"))
    assert len(list(home.glob("groceries/test/*/*/*.jpg.xmp"))) == 10


LEFT = {
    "bases": ["exported/config.json", "for-ollama/Modelfile", "runs/facts/model"],
    "choosing": ["second.html", "runs/chosen/model", "checked.csv"],
    "clusters": ["runs/cluster/model", "raycap/data/coco/val2017"],
    "data": ["downloaded-coco/val2017", "open-images/train", "coco-prepared/raycap-data.json"],
    "decoding": ["table.csv", "captions.parquet", "tagged.csv"],
    "names": ["runs/names/model", "runs/more/model"],
    "papers": ["table/table.md"],
    "ps3": ["raycap/runs/*/captions/all_captions.json"],
    "python": ["runs/python/model"],
    "review": ["runs/next/annotations.json"],
    "running": ["raycap/runs/*/ranking.csv"],
    "scores": ["results.json"],
    "sidecars": ["flowers/*.jpg.xmp"],
    "train": ["runs/all/model", "runs/small/model", "runs/a/evaluations/*/report.html"],
    "turbo": ["star.png"],
}


def name_of(page):
    return page.relative_to(ROOT / "docs").with_suffix("").as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES[1:] if name_of(page) != "guide"], ids=name_of)
def test_a_pages_commands_run(page, home):
    run_page(page, home)
    for code in blocks(page, "python") if page.stem != "architecture" else ():
        exec(code, found := {})
        assert "dog" in found["caption"].lower() or "grass" in found["caption"].lower()
    for text in blocks(page, "yaml"):
        (home / "space.yaml").write_text(text)
        assert Space.read(home / "space.yaml").count == read_yaml(home / "space.yaml")["trials"]
    assert [name for name in LEFT.get(name_of(page), ()) if not list(home.glob(name))] == []


@pytest.mark.filterwarnings("ignore:.*length limit")
def test_the_demo_shows_photos_that_no_training_saw_before_and_after(home, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "jobs")
    monkeypatch.setattr("raycap.vlm.model._MAX_TOKENS_UNTRAINED", 8)  # a random base never ends by itself
    stamps_by_label = runpy.run_path(ROOT / "jobs/demo_photos.py")["STAMPS_BY_LABEL"]
    stamps = [Path(folder, name) for folder, names in stamps_by_label.values() for name in names.split()]
    for number, stamp in enumerate(stamps):
        (tmp_path / stamp.parent).mkdir(parents=True, exist_ok=True)
        Image.new("RGBA", (40, 30), (5 * number, 0, 99, 255)).save(tmp_path / f"{stamp}.png")

    runpy.run_path(ROOT / "jobs/demo.py")["main"](tmp_path, out := tmp_path / "demo")

    config = read_config(out / "run")
    assert set(config.names) == set(stamps_by_label) and len(config.prior.captions) > len(stamps_by_label)
    split = json.loads((out / "run/split.json").read_text())
    of_the_run = split["trained_on"] + split["set_aside"]
    went_in, came_out = (out / "index.html").read_text().split("What came out")
    shown = [out / unquote(link) for link in re.findall(r'src="(.*?)"', came_out)]
    assert len(shown) == came_out.count("Before:") == came_out.count("After:") == 13
    assert all(photo.is_file() for photo in shown)
    assert {photo.name for photo in shown}.isdisjoint(Path(name).name for name in of_the_run)
    assert went_in.count("<img") == len(of_the_run) == len(stamps) - len(shown)
