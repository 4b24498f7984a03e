import pytest

from raycap.errors import InputError
from raycap.models.hub import COMMITS, fetch, whereabouts

MODEL, NEWER = "facebook/dinov2-small", "a" * 40


@pytest.fixture
def store(tmp_path, monkeypatch):
    """An offline hub cache whose main branch has moved on. Gives a function that adds a commit."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    folder = tmp_path / "models--facebook--dinov2-small"
    (folder / "refs").mkdir(parents=True)
    (folder / "refs/main").write_text(NEWER)

    def add(commit):
        (folder / "snapshots" / commit).mkdir(parents=True)
        (folder / "snapshots" / commit / "model.safetensors").write_text(commit)

    return add


def test_the_pinned_commit_beats_the_main_branch_and_a_named_one_beats_both(store):
    store(NEWER)
    store(COMMITS[MODEL])
    assert fetch(MODEL, "model.safetensors").read_text() == COMMITS[MODEL]
    assert fetch(f"{MODEL}@{NEWER}", "model.safetensors").read_text() == NEWER
    assert whereabouts(MODEL) == "on disk"


def test_without_a_network_another_commit_never_stands_in(store):
    with pytest.raises(
        InputError, match=f"hf download {MODEL} model.safetensors --revision {COMMITS[MODEL]}"
    ):
        fetch(MODEL, "model.safetensors")
    store(NEWER)
    with pytest.raises(InputError, match="Cannot download"):
        fetch(MODEL, "model.safetensors")
