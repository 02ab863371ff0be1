"""Arguments for `vllm serve` and its `--config` file, read as vLLM reads them."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from traceio.common.errors import TraceError

_SHORT = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "pcp": "prefill-context-parallel-size",
    "dp": "data-parallel-size",
    "dcp": "decode-context-parallel-size",
    "ep": "enable-expert-parallel",
    "q": "quantization",
    "sc": "speculative-config",
}
_SIZES = ("max-model-len", "max-num-batched-tokens", "kv-cache-memory-bytes")  # these may be written 128K
_WHOLE = (
    *_SIZES,
    *(name for name in _SHORT.values() if name.endswith("-size")),
    "max-num-seqs",
    "block-size",
)
# vLLM takes any start of a name that is not ambiguous. These are the names on which our defaults depend.
_ABBREVIATED = (*_WHOLE, "gpu-memory-utilization", "load-format", "dtype", "api-key", "hf-token")
_FLAG = re.compile(r"--?([A-Za-z][^=]*)(?:=(.*))?", re.DOTALL)


class VllmOptions(dict[str, Any]):
    """Values by the option's long name. A switch is stored once: `no-x` and `disable-x` as its opposite."""

    def put(self, spelling: str, value: Any) -> None:
        name, negated = _plain(spelling)
        self[name] = (not value) if negated else _typed(name, value)

    def value(self, spelling: str) -> Any:
        name, negated = _plain(spelling)
        return (not self[name]) if negated and name in self else self.get(name)


def read_arguments(words: Sequence[str]) -> VllmOptions:
    """The last of an option's values stands. `--a.b 1` gives `{"b": 1}`."""
    options = VllmOptions()
    for word, following in zip(words, (*words[1:], "--end"), strict=False):
        if not (flag := _FLAG.fullmatch(word)):
            continue
        value = flag[2] if flag[2] is not None else True if _FLAG.fullmatch(following) else following
        name, _, key = flag[1].partition(".")
        if key:
            so_far = options.value(name)
            value = (so_far if isinstance(so_far, dict) else {}) | {key: _typed(key, value)}
        options.put(name, value)
    return options


def read_config(path: object) -> VllmOptions:
    import yaml

    try:
        content = yaml.safe_load(Path(str(path)).read_bytes())
    except OSError as error:
        raise TraceError(f"vLLM's --config {path} can't be read: {error.strerror}. Check the path.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:  # its words may quote a line with a key
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise TraceError(f"vLLM's --config {path} is not valid YAML{where}. Correct the file.") from None
    if not isinstance(content, dict):
        raise TraceError(f"vLLM's --config {path} must hold lines such as `max-num-seqs: 64`.")
    options = VllmOptions()
    for name, value in content.items():
        options.put(str(name), value)
    return options


def _plain(spelling: str) -> tuple[str, bool]:
    name = spelling.lstrip("-").replace("_", "-")
    name, negated = _SHORT.get(name, name.removeprefix("no-")), name.startswith("no-")
    if name.startswith("disable-"):
        return f"enable-{name.removeprefix('disable-')}", not negated
    longer = [known for known in _ABBREVIATED if known.startswith(name)]
    return longer[0] if len(longer) == 1 and len(name) > 3 else name, negated


def _typed(name: str, value: Any) -> Any:
    text = str(value).strip()
    if name == "max-model-len" and text.lower() == "auto":
        return -1
    if name in _SIZES and (size := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])|(\d+)([KMGT])", text)):
        unit = size[2] or size[4]
        return int(float(text[:-1]) * (1024 if unit.isupper() else 1000) ** ("kmgt".index(unit.lower()) + 1))
    if name in _WHOLE or name == "gpu-memory-utilization":
        try:
            return int(text) if name in _WHOLE else float(text)
        except ValueError:
            raise TraceError(f"vLLM's --{name} takes a number, and was given {value!r}.") from None
    try:
        return json.loads(value)
    except (TypeError, ValueError, RecursionError):
        return value
