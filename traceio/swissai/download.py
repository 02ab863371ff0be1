"""Fetching the real files from the Hugging Face Hub, at one revision and checked against their hashes."""

from __future__ import annotations

import hashlib
import re
import shutil
import textwrap
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from traceio.common.cache import cache_dir
from traceio.common.display import note, progress
from traceio.common.errors import TraceError
from traceio.common.refusals import Value, hub_remedy, patiently
from traceio.swissai.locate import CONFIGS, REPOSITORY, REVISION, not_found

_TIMEOUT_S = 20
_PINNED: dict[str, Any] = {"repo_type": "dataset", "revision": REVISION}


def download_folder() -> Path:
    """A file gets its name in here only once its hash has been checked."""
    return cache_dir() / "downloads" / REVISION[:8]


def hub_url(config: str) -> str:
    from huggingface_hub import hf_hub_url

    return hf_hub_url(REPOSITORY, CONFIGS[config].file, **_PINNED)


def hub_size(config: str, token: str | bool | None = None) -> int:
    """The file's bytes. Asking also shows whether the Hub can be reached."""
    from huggingface_hub import get_hf_file_metadata

    size = _ask(config, lambda: get_hf_file_metadata(hub_url(config), token=token, timeout=_TIMEOUT_S)).size
    return size or CONFIGS[config].size


def describe_size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def fetch(config: str, token: str | bool | None = None) -> Path:
    """The real file in the cache folder, downloaded on first use."""
    path = download_folder() / CONFIGS[config].file
    return path if path.is_file() else download(config, path.parent, token)


def download(config: str, folder: Path, token: str | bool | None = None) -> Path:
    """Put the real file in `folder`. One that is there already is checked, and never replaced."""
    from filelock import FileLock

    path = folder / CONFIGS[config].file
    if path.exists():
        if fault := _fault(path, config, token):
            raise TraceError(f"{path} is not the published file: {fault}. Move it, or choose another folder.")
        return path
    size = hub_size(config, token)
    staging = folder / ".downloading"
    staging.mkdir(parents=True, exist_ok=True)
    with FileLock(staging / f"{config}.lock"):
        if not path.exists():  # else another process fetched it while we waited
            try:
                _transfer(config, size, staging / config, path, token)
            finally:
                shutil.rmtree(staging / config, ignore_errors=True)
    return path


def _transfer(config: str, size: int, staging: Path, path: Path, token: str | bool | None) -> None:
    from huggingface_hub import hf_hub_download

    shutil.rmtree(staging, ignore_errors=True)  # what a killed download left
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise TraceError(
            f"{path.name} takes {describe_size(size)}, and {path.parent} has {describe_size(free)} free. "
            "Make room, or choose another disk with DATASYS_TRACE_CACHE or `download --dir`."
        )
    note(f"Downloading {path.name} ({describe_size(size)}) from {REPOSITORY} to {path.parent}.")
    if CONFIGS[config].kind != "reuse":
        note("To try things on synthetic rows first, interrupt this and run `datasys-trace synth data`.")
    _ask(config, partial(hf_hub_download, REPOSITORY, path.name, local_dir=staging, token=token, **_PINNED))
    if fault := _fault(staging / path.name, config, token):
        raise TraceError(f"The download of {path.name} is damaged, and was removed: {fault}. Try again.")
    (staging / path.name).replace(path)


def _fault(path: Path, config: str, token: str | bool | None) -> str | None:
    expected = CONFIGS[config].sha256 or _listed_sha256(config, token)
    digest = hashlib.sha256()
    with path.open("rb") as file, progress(f"Checking {path.name}", path.stat().st_size, "bytes") as advance:
        while block := file.read(1 << 22):
            digest.update(block)
            advance(len(block))
    return None if digest.hexdigest() == expected else f"its SHA-256 is {digest.hexdigest()}, not {expected}"


def _listed_sha256(config: str, token: str | bool | None) -> str:
    """The Hub's own record, for the files whose hash nobody has published. The HTTP ETag is not the hash."""
    from huggingface_hub import HfApi

    list_files = partial(HfApi(token=token).get_paths_info, REPOSITORY, CONFIGS[config].file, **_PINNED)
    for file in _ask(config, list_files):
        if large := getattr(file, "lfs", None):
            return str(large.sha256)
    raise not_found(config, "the Hub lists no hash to check it against")


def _ask(config: str, ask_hub: Callable[[], Value]) -> Value:
    # The Hub's client raises the errors of whichever HTTP library its version uses.
    try:
        return patiently(ask_hub)
    except Exception as error:
        detail = textwrap.shorten(re.sub(r"\S+://\S+", "URL", str(error)), 100, placeholder="...")
        cause = f"{type(error).__name__}: {detail}"
        size = describe_size(CONFIGS[config].size)
        why = f"fetching its {size} from {REPOSITORY} on the Hub failed ({cause})"
        raise not_found(config, why, hub_remedy(error)) from None
