import os
import shutil

import psutil
import pytest

from raycap.metrics import java
from raycap.metrics.captions import score_captions
from raycap.metrics.java import MetricUnavailableError, java_scores

CAPTIONS, REFERENCES = [["a", "dog"]], [[["a", "dog"]]]


@pytest.fixture
def fake_java(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "java").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "java").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


def test_without_java_the_other_scores_survive(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    values, notes = score_captions({1: "a dog", 2: "a cat"}, {1: ["a dog"], 2: ["a cat"]}, java=True)
    assert values["ROUGE_L"] == 1 and "METEOR" not in values
    assert [note.partition(";")[0] for note in notes] == [
        f"No {name}: no `java` on PATH" for name in java.JAVA_METRICS
    ]


def test_a_java_that_exits_is_reported(fake_java):
    fake_java("exit 1")
    with pytest.raises(MetricUnavailableError, match="`java` failed"):
        java_scores("METEOR", CAPTIONS, REFERENCES, [[0]])


def test_a_java_that_never_answers_is_ended(fake_java, tmp_path):
    fake_java(f"echo $$ > '{tmp_path}/pid'; exec sleep 600")
    with pytest.raises(MetricUnavailableError, match="no answer"):
        java_scores("METEOR", CAPTIONS, REFERENCES, [[0]], timeout=3)
    pid = int((tmp_path / "pid").read_text())
    try:
        process = psutil.Process(pid)
        psutil.wait_procs([process], timeout=1)
        assert process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        pass


@pytest.mark.skipif(not shutil.which("java"), reason="needs Java")
def test_spice_without_its_download_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(java, "_spice_models", lambda: tmp_path / "absent.jar")
    with pytest.raises(MetricUnavailableError, match="not downloaded; run: python -c"):
        java_scores("SPICE", CAPTIONS, REFERENCES, [[0]])
