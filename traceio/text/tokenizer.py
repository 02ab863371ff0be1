"""The served model's tokenizer: safe ids for made-up prompts, and token counts for real ones.

The ids come from reading `tokenizer.json` alone, because importing `transformers` takes longer than
the rest of a replay's start. `transformers` is loaded on the first count.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from traceio.common.errors import TraceError
from traceio.common.refusals import hub_remedy, patiently

# Common vocabularies have 30,000 entries or more, with their control and byte tokens below 1,000 or on top.
FALLBACK_IDS = range(1_000, 20_000)
_FEWEST_IDS = 16
_HUB_TIMEOUT_S = 3.0
HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
# ASCII letters after at most one space mark (byte-level BPE's or SentencePiece's). Every tokenizer family
# spells these as themselves, so none is half a UTF-8 character, a `<0x0A>` byte or an `[unused1]` slot.
_MARKS = ("Ġ", "▁")
_Vocab = tuple[Iterable[tuple[str, int]], set[int]]  # each token with its id, and the ids of the added ones


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]]  # a Unigram model lists (token, score) in id order


class _File(msgspec.Struct):
    model: _Model
    added_tokens: list[dict[str, Any]] = []


@dataclass(eq=False)
class Tokenizer:
    """`safe_ids` always works. The rest needs a real tokenizer, which `problem` says is missing."""

    name: str
    safe_ids: np.ndarray  # sorted; no special or added token, and each decodes to whole characters
    problem: str | None = None  # a note for the user, when there is no real tokenizer
    trust_remote_code: bool = False
    plain_tokens: dict[int, str] = field(default_factory=dict, repr=False)
    cause: str = ""  # why there is none, and any cure

    @cached_property
    def pretrained(self) -> Any:
        """The `transformers` tokenizer. Raises TraceError where there is none."""
        if self.problem:
            raise TraceError(
                f"Text needs the model's tokenizer, and {self.name!r} is not one that can be loaded. "
                f"Give --tokenizer a Hub name or a local folder. {self.cause}".rstrip()
            )
        try:
            return _from_pretrained(self.name, self.trust_remote_code)
        except TraceError as error:
            self.problem = str(error)  # so that every row does not try again
            raise

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        ids: list[int] = self.pretrained.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        return ids

    def encode_many(self, texts: list[str], *, add_special_tokens: bool = False) -> list[list[int]]:
        """On all cores, and without the offsets and masks that `transformers` would work out."""
        if not self.pretrained.is_fast:
            return [self.encode(text, add_special_tokens=add_special_tokens) for text in texts]
        backend = self.pretrained.backend_tokenizer
        backend.no_truncation()  # a tokenizer.json may ask for either
        backend.no_padding()
        return [text.ids for text in backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)]


def load_tokenizer(name_or_path: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Tokenizer:
    """Look in a local path, then the Hub's cache, then the Hub. Never raises: see `Tokenizer.problem`."""
    name = os.fspath(name_or_path)
    try:
        if (local := Path(name).expanduser()).exists():
            name = str(local)
            file: Path | None = local / "tokenizer.json" if local.is_dir() else local
        else:
            file = _hub_file(name)
        pairs, added = _read_vocab(file) if file and file.is_file() else _ask_vocab(name, trust_remote_code)
        tokens = {
            i: text
            for text, i in pairs
            if isinstance(text, str)
            and (word := text[1:] if text[:1] in _MARKS else text).isascii()
            and word.isalpha()
            and i not in added
        }
        if len(tokens) < _FEWEST_IDS:
            raise ValueError(f"only {len(tokens)} of its tokens are plain letters")
    except Exception as error:  # the Hub client and transformers have no common error type
        problem = (
            f"No tokenizer could be loaded for {name!r} ({first_line(error)}). Made-up prompts use ids "
            f"{FALLBACK_IDS.start:,} to {FALLBACK_IDS.stop - 1:,}; --tokenizer takes a Hub name or a folder. "
            f"{hub_remedy(error)}"
        ).rstrip()
        cause = f"The cause: {first_line(error)}. {hub_remedy(error)}"
        return Tokenizer(name, np.arange(FALLBACK_IDS.start, FALLBACK_IDS.stop), problem, cause=cause)
    ids = np.sort(np.fromiter(tokens, np.int64, len(tokens)))
    return Tokenizer(name, ids, None, trust_remote_code, tokens)


def _hub_file(name: str) -> Path | None:
    """A Hub model's `tokenizer.json`, or None where the model keeps its tokenizer in another form."""
    if not HUB_NAME.fullmatch(name):
        raise FileNotFoundError("no such file or folder")
    from huggingface_hub.constants import HF_HUB_CACHE

    # The documented layout of the Hub's cache: the client's own look-up would import its HTTP stack.
    folder = Path(HF_HUB_CACHE, "models--" + name.replace("/", "--"))
    with suppress(FileNotFoundError):
        cached = folder / "snapshots" / (folder / "refs/main").read_text().strip() / "tokenizer.json"
        if cached.is_file():
            return cached
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    try:
        # One short try first: a download retries for a long time on a machine with no network.
        patiently(lambda: get_hf_file_metadata(hf_hub_url(name, "tokenizer.json"), timeout=_HUB_TIMEOUT_S))
    except EntryNotFoundError:
        return None
    except Exception as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        answer = f"answers {status}" if status else "cannot be reached"
        raise FileNotFoundError(f"it is no local path, and the Hub {answer}") from error
    return Path(patiently(lambda: hf_hub_download(name, "tokenizer.json")))


def _read_vocab(file: Path) -> _Vocab:
    parsed = msgspec.json.decode(file.read_bytes(), type=_File)
    vocab = parsed.model.vocab
    pairs = vocab.items() if isinstance(vocab, dict) else ((entry[0], i) for i, entry in enumerate(vocab))
    return pairs, {token["id"] for token in parsed.added_tokens}


def _ask_vocab(name: str, trust_remote_code: bool) -> _Vocab:
    loaded = _from_pretrained(name, trust_remote_code)
    return loaded.get_vocab().items(), {*loaded.all_special_ids, *getattr(loaded, "added_tokens_decoder", ())}


def _from_pretrained(name: str, trust_remote_code: bool) -> Any:
    path = Path(name)
    if path.is_dir() and not any(path.glob("*token*")) and not any(path.glob("*vocab*")):
        raise TraceError(f"the folder {name} holds no tokenizer files")
    # Otherwise it warns that PyTorch is missing, which a tokenizer does not need.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        if path.is_file() and not path.with_name("tokenizer_config.json").exists():
            return PreTrainedTokenizerFast(tokenizer_file=name)
        source = str(path.parent) if path.is_file() else name
        return AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise TraceError(f"transformers cannot load the tokenizer {name!r}: {first_line(error)}") from error


def first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
