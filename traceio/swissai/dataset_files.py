"""The files behind one `load_dataset` call: which they are, whether they changed, and how to open them."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from datasets import DownloadConfig
from datasets.data_files import DataFilesDict, sanitize_patterns
from datasets.utils.file_utils import xopen
from huggingface_hub import HfFileSystem

from traceio.common import cache
from traceio.common.display import note
from traceio.swissai import download
from traceio.swissai.locate import CONFIGS, REPOSITORY, REVISION, SYNTHETIC, Provenance, find_local
from traceio.swissai.rows import origin, read_rows

# Raise this when a change to the coercions changes some row, so that older prepared copies go unused.
_ROWS_VERSION = 1


def _is_url(file: object) -> bool:
    return "://" in str(file)


def base_folder(data_dir: str | os.PathLike[str] | None) -> str:
    return str(data_dir if _is_url(data_dir) else Path(data_dir or ".").expanduser().absolute())


def patterns(data_files: Any, base: str) -> Any:
    """`data_files` as `datasets` resolves it, but with brackets in the name of a real file as brackets."""
    if data_files is None or isinstance(data_files, DataFilesDict):
        return data_files

    def pattern(given: object) -> str:
        if _is_url(given) or _is_url(base):
            return str(given)
        name = Path(str(given)).expanduser()
        if (path := Path(base, name)).is_file():
            return glob.escape(str(path))
        return str(Path(glob.escape(base), name))

    splits = sanitize_patterns([data_files] if isinstance(data_files, os.PathLike) else data_files)
    return {split: list(map(pattern, given)) for split, given in splits.items()}


class Files:
    """A config's files: those given, else the one found on this machine, else the Hub's."""

    def __init__(self, config: Any, token: str | bool | None, storage_options: dict[str, Any]):
        self._config, self._kind = config.name, CONFIGS[config.name].kind
        self._access = DownloadConfig(token=token, storage_options=storage_options)
        self._splits: dict[str, list[str]] = {}  # none for the Hub's file
        if config.data_files:
            self._splits = {str(split): list(files) for split, files in config.data_files.items()}
        elif _is_url(config.data_dir):
            self._splits = {"train": [f"{config.data_dir.rstrip('/')}/{CONFIGS[config.name].file}"]}
        elif path := find_local(config.name, config.data_dir):
            self._splits = {"train": [str(path)]}
        self._all = [file for files in self._splits.values() for file in files]

    def state(self) -> str:
        """Text that changes when any file does."""
        stamps = [self._remote_stamp(f) if _is_url(f) else cache.stamp(Path(f)) for f in self._all]
        return cache.digest(_ROWS_VERSION, stamps or REVISION)[:16]

    def _remote_stamp(self, url: str) -> object:
        if url.startswith("hf://"):  # `datasets` would go by the branch's name
            facts = HfFileSystem(token=self._access.token).info(url, refresh=True)
            return facts.get("blob_id") or os.urandom(8)
        known = DataFilesDict.from_patterns({"train": [url]}, download_config=self._access)
        # A server that gives no version or time leaves no way to tell, so its file is always read again.
        return known["train"].origin_metadata[0] or os.urandom(8)

    def announce(self) -> set[Provenance]:
        """Whose the rows are. A note names synthetic files."""
        origins = {file: origin(self.rows(file)) for file in self._all}
        if synthetic := [file for file in origins if origins[file] is Provenance.SYNTHETIC]:
            self._note_synthetic(synthetic)
        return set(origins.values()) or {Provenance.PUBLISHED}

    def _note_synthetic(self, synthetic: list[str]) -> None:
        remedy = "`datasys-trace download` fetches the real files."
        if (real := download.download_folder() / CONFIGS[self._config].file).is_file():
            remedy = f"For the real file, set DATASYS_TRACE_DIR={real.parent}"
        others = f" (like {len(synthetic) - 1} more of the files)" if len(synthetic) > 1 else ""
        note(f"{synthetic[0].partition('?')[0]}{others} {SYNTHETIC} {remedy}")

    def by_split(self, manager: Any) -> dict[str, list[str]]:
        """Each split's files, which are local unless the download manager is one that streams."""
        if self._splits:
            if not manager.is_streaming:
                manager.download_config.force_download = True  # its own copy is named after the URL alone
            return {
                split: [str(manager.download(file)) if _is_url(file) else file for file in files]
                for split, files in self._splits.items()
            }
        name = CONFIGS[self._config].file
        if not manager.is_streaming or (download.download_folder() / name).is_file():
            return {"train": [str(download.fetch(self._config, self._access.token))]}
        size = download.describe_size(download.hub_size(self._config, self._access.token))
        note(f"Streaming {name} ({size}) from {REPOSITORY}. Only the part that is read gets fetched.")
        return {"train": [download.hub_url(self._config)]}

    def rows(self, file: str) -> Iterator[dict[str, Any]]:
        if not _is_url(file):
            yield from read_rows(file, self._kind)
            return
        # Without a block size, fsspec wants byte ranges, which a plain web server may not offer.
        whole = (
            {"block_size": 0} if file.startswith("http") and file != download.hub_url(self._config) else {}
        )
        with xopen(file, "rb", download_config=self._access, **whole) as opened:
            yield from read_rows(opened, self._kind, file.partition("?")[0].rpartition("/")[2])
