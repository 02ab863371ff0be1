"""Ask a server what it serves and what it has counted. No generation request is sent from here."""

import http.client
import json
import os
import re
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from replay.wire.stream import error_message, one_line
from traceio.common.errors import TraceError

KEY_VARIABLES = ("DATASYS_TRACE_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")

_TIMEOUT_S = 10.0
_NO_ANSWER = (OSError, http.client.HTTPException)
_MAX_BYTES = 32 << 20
_SAMPLE = re.compile(r"^(vllm:\w+)(?:\{(.*)\})?[ \t]+(\S+)", re.MULTILINE)
_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_COUNTERS = {
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "generation_tokens",
    "vllm:prompt_tokens_cached_total": "cached_tokens",
    "vllm:prefix_cache_hits_total": "prefix_cache_hits",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:request_success_total": "requests",
}


class Address(NamedTuple):
    """A server's root. `prefix` is the path in front of /v1, and `url` is safe to print and store."""

    url: str
    tls: bool
    host: str
    port: int
    netloc: str
    prefix: str

    @classmethod
    def parse(cls, url: str) -> "Address":
        """Take the root with or without a scheme, /v1 or an endpoint's path."""
        text = url.strip()
        if "@" in text or "?" in text:
            # The value is not shown, since these are the parts that hold secrets.
            raise TraceError("--url must not hold a user, password or query; put a key in VLLM_API_KEY")
        try:
            parts = urlsplit(text if "://" in text else f"http://{text}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
            if parts.scheme not in ("http", "https") or not re.fullmatch(r"[\w.:%-]+", host):
                raise ValueError(url)
        except ValueError:
            raise TraceError(
                f"--url {url!r} is not a server's address, such as http://127.0.0.1:8000"
            ) from None
        tls = parts.scheme == "https"
        prefix = re.sub(r"/v1(/models|/completions|/chat/completions)?$", "", parts.path.rstrip("/"))
        prefix = quote(prefix, safe="/%:")
        netloc = (f"[{host}]" if ":" in host else host) + ("" if port is None else f":{port}")
        port = (443 if tls else 80) if port is None else port
        return cls(f"{parts.scheme}://{netloc}{prefix}", tls, host, port, netloc, prefix)


@dataclass(frozen=True)
class ServerInfo:
    """What a server says of itself. What it does not publish is None."""

    model: str
    max_model_len: int | None = None
    version: str | None = None
    block_size: int | None = None
    num_blocks: int | None = None  # vLLM's null block included; None where several engines share the work
    prefix_caching: bool | None = None
    root: str | None = None  # the name or path that the model was loaded from: a likely tokenizer
    vocab_size: int | None = None


class _Unserved(TraceError):
    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason}; {remedy}")
        self.reason = reason


def api_key() -> str | None:
    """The key from the environment: the first of `KEY_VARIABLES` that is set."""
    return next((key for name in KEY_VARIABLES if (key := os.environ.get(name, "").strip())), None)


def request_headers(address: Address, api_key: str | None) -> dict[str, str]:
    headers = {"Host": address.netloc, "User-Agent": "datasys-trace", "Accept-Encoding": "identity"}
    if api_key:
        if not (api_key.isascii() and api_key.isprintable()):
            raise TraceError("the API key holds a line break or a character outside ASCII; set it again")
        headers["Authorization"] = f"Bearer {api_key}"
    return headers


def probe(url: str, api_key: str | None = None, model: str | None = None) -> ServerInfo:
    """Read /v1/models, /version and /metrics, of which only the first must exist.

    `model` picks one of the served models and must be among them; the default is the first.
    """
    address = Address.parse(url)
    cards = _model_cards(address, api_key)
    if model is None and not cards:
        raise TraceError(f"{address.url}/v1/models lists no model; name one with --model")
    if model is not None and cards and model not in cards:
        served = one_line(", ".join(cards), api_key)
        raise TraceError(f"{address.url} does not serve {model!r}; it serves {served}")
    model = next(iter(cards)) if model is None else model
    card = cards.get(model, {})
    card = cards.get(str(card.get("parent")), card)  # an adapter has the limits of its base model
    meta = card["meta"] if isinstance(card.get("meta"), dict) else {}  # llama.cpp
    samples = _metrics(address, api_key)
    engines = [dict(_LABEL.findall(text)) for name, text, _ in samples if name == "vllm:cache_config_info"]
    cache = engines[0] if engines else {}
    version = _object(_optional(address, "/version", api_key)).get("version")
    return ServerInfo(
        model=model,
        max_model_len=_positive(card.get("max_model_len")) or _positive(meta.get("n_ctx")),
        version=one_line(version, api_key) if isinstance(version, str) else None,
        block_size=_positive(cache.get("block_size")),
        num_blocks=_positive(cache.get("num_gpu_blocks")) if len(engines) == 1 else None,
        prefix_caching={"True": True, "False": False}.get(cache.get("enable_prefix_caching", "")),
        root=card["root"] if isinstance(card.get("root"), str) else None,
        vocab_size=_positive(meta.get("n_vocab")),
    )


def read_counters(url: str, api_key: str | None = None) -> dict[str, int]:
    """vLLM's totals from /metrics, summed over its engines. Those it does not publish are left out."""
    totals: dict[str, int] = {}
    for name, _, text in _metrics(Address.parse(url), api_key):
        with suppress(KeyError, ValueError, OverflowError):  # another metric, or no finite number
            totals[_COUNTERS[name]] = totals.get(_COUNTERS[name], 0) + round(float(text))
    return totals


def is_ready(url: str) -> bool:
    """One quick look at a vLLM that is starting."""
    with suppress(*_NO_ANSWER):
        return _get(Address.parse(url), "/health", None, timeout_s=1)[0] == 200
    return False


def why_unhealthy(url: str, api_key: str | None = None) -> str | None:
    """Why the server cannot serve, or None if it seems able to."""
    address = Address.parse(url)
    try:
        _model_cards(address, api_key)
        status, _ = _get(address, "/health", api_key)
    except _Unserved as error:
        return error.reason
    except _NO_ANSWER:
        return None  # not every server has /health
    # vLLM's API server can outlive its engine. 501 only says that there is no such page.
    return f"{address.url}/health gives HTTP {status}" if status >= 500 and status != 501 else None


def _model_cards(address: Address, api_key: str | None) -> dict[str, dict[str, Any]]:
    try:
        status, body = _get(address, "/v1/models", api_key)
    except _NO_ANSWER as error:
        reason = one_line(getattr(error, "strerror", None) or str(error), api_key)
        raise _Unserved(f"cannot reach {address.url}: {reason}", "start the server or check --url") from None
    if status in (401, 403):
        state = "refused the API key" if api_key else "needs an API key"
        raise _Unserved(f"{address.url} {state} (HTTP {status})", f"set {' or '.join(KEY_VARIABLES)}")
    cards = _object(body).get("data")
    if status != 200 or not isinstance(cards, list):
        words = one_line(error_message(body, status), api_key)[:120]
        reason = f"{address.url}/v1/models gave no list of models (HTTP {status}: {words})"
        raise _Unserved(reason, "check --url")
    return {card["id"]: card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)}


def _get(
    address: Address, path: str, api_key: str | None, timeout_s: float = _TIMEOUT_S
) -> tuple[int, bytes]:
    kind = http.client.HTTPSConnection if address.tls else http.client.HTTPConnection
    with closing(kind(address.host, address.port, timeout=timeout_s)) as connection:
        connection.request("GET", address.prefix + path, headers=request_headers(address, api_key))
        response = connection.getresponse()
        return response.status, response.read(_MAX_BYTES)


def _optional(address: Address, path: str, api_key: str | None) -> bytes:
    with suppress(*_NO_ANSWER):
        status, body = _get(address, path, api_key)
        return body if status == 200 else b""
    return b""


def _metrics(address: Address, api_key: str | None) -> list[tuple[str, str, str]]:
    return _SAMPLE.findall(_optional(address, "/metrics", api_key).decode(errors="replace"))


def _object(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _positive(value: object) -> int | None:
    text = str(value)
    return (int(text) or None) if re.fullmatch(r"[0-9]{1,18}", text) else None
