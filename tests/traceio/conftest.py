import json

import pytest


@pytest.fixture
def load(tmp_path, monkeypatch):
    """`load_dataset` of our name, in an empty folder, with a cache of its own and no network."""
    import datasets
    import huggingface_hub.constants

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / ".datasets")

    def load(*arguments, **options):
        return datasets.load_dataset("datasys_trace", *arguments, **{"split": "train"} | options)

    return load


@pytest.fixture
def write(tmp_path):
    """Write rows as JSON lines. Each gets an id and a time unless it has its own."""

    def write(name, *rows):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        usual = {"id": "a", "created_at": "2025-08-21T14:34:25.590Z"}
        path.write_text("".join(json.dumps(usual | row) + "\n" for row in rows))
        return path

    return write
