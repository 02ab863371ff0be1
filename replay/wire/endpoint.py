"""Ask a server what it serves and what it has counted. No generation request is sent from here."""

import http.client
import json
import os
import re
import socket
import threading
from collections.abc import Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from replay.wire.published import BatchLimits, Feature, Metrics, configured_limits, positive
from replay.wire.stream import error_message, one_line
from traceio.common.display import note
from traceio.common.errors import TraceError

KEY_VARIABLES = ("DATASYS_TRACE_API_KEY", "VLLM_API_KEY", "OPENAI_API_KEY")

Headers = Mapping[str, str]

_TIMEOUT_S = 10.0
_SHORTEST_SECRET = 8  # blanking shorter words would garble messages
_CONFIG_PAGE = "/server_info?config_format=json"
_CONFIG_TIMEOUT_S = 60.0  # for its first answer, vLLM surveys its machine and packages
_NO_ANSWER = (OSError, http.client.HTTPException)
_MAX_BYTES = 32 << 20
_OPENAI_HOST = re.compile(r"(.+\.)?api\.openai\.com\.?")


class Address(NamedTuple):
    """A server's root. `prefix` is the path in front of /v1, and `url` is safe to print and store."""

    url: str
    tls: bool
    host: str
    port: int
    netloc: str
    prefix: str
    headers: Headers  # the user's own, for every request

    @classmethod
    def parse(cls, url: str, headers: Headers | None = None) -> "Address":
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
        return cls(f"{parts.scheme}://{netloc}{prefix}", tls, host, port, netloc, prefix, headers or {})

    def quoted(self, message: str, api_key: str | None) -> str:
        """The server's words, fit to store: it may repeat the key or a header."""
        for name, value in self.headers.items():
            for secret in (value, *value.split()):
                if len(secret) >= _SHORTEST_SECRET:
                    message = message.replace(secret, f"[{name}]")
        return one_line(message, api_key)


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
    features: tuple[Feature, ...] = ()
    limits: BatchLimits = field(default_factory=BatchLimits)
    models: tuple[str, ...] = ()  # every name that it serves
    adapters: tuple[str, ...] = ()  # those of them whose cached blocks are their own


class _Unserved(TraceError):
    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason}; {remedy}")
        self.reason = reason


def key_variable() -> str | None:
    """The first of `KEY_VARIABLES` that is set."""
    return next((name for name in KEY_VARIABLES if os.environ.get(name, "").strip()), None)


def api_key() -> str | None:
    return os.environ[name].strip() if (name := key_variable()) else None


def describe_key(url: str | None) -> str | None:
    """For a plan: whose key goes where, if one is set. No `url` stands for a server that we start."""
    if (name := key_variable()) is None:
        return None
    if url is None:
        return f"the key in {name} goes to the vLLM that we start"
    address = Address.parse(url)
    return f"the key in {name} goes to {address.netloc}{'' if address.tls else ', unencrypted'}"


def warn_of_foreign_key(url: str | None) -> None:
    """Call this before the first request, as the probe carries the key too."""
    if url and key_variable() == "OPENAI_API_KEY" and not _OPENAI_HOST.fullmatch(Address.parse(url).host):
        note(
            f"Warning: OPENAI_API_KEY is sent to {Address.parse(url).netloc}, which is not OpenAI's. "
            f"Unset it, or put this server's key in {KEY_VARIABLES[0]}."
        )


def request_headers(address: Address, api_key: str | None) -> dict[str, str]:
    headers = {"Host": address.netloc, "User-Agent": "datasys-trace", "Accept-Encoding": "identity"}
    if api_key:
        if not (api_key.isascii() and api_key.isprintable()):
            raise TraceError("the API key holds a line break or a character outside ASCII; set it again")
        headers["Authorization"] = f"Bearer {api_key}"
    replaced = {name.lower() for name in address.headers}
    return {name: value for name, value in headers.items() if name.lower() not in replaced} | {
        **address.headers
    }


def probe(
    url: str, api_key: str | None = None, model: str | None = None, headers: Headers | None = None
) -> ServerInfo:
    """Read /v1/models, /version, /metrics and /server_info, of which only the first must exist.

    `model` picks one of the served models and must be among them; the default is the first.
    """
    address = Address.parse(url, headers)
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
    metrics = _metrics(address, api_key)
    version = _object(_optional(address, "/version", api_key)).get("version")
    config = _optional(address, _CONFIG_PAGE, api_key, _CONFIG_TIMEOUT_S) if _is_vllm(cards) else b""
    context = positive(card.get("max_model_len")) or positive(meta.get("n_ctx"))
    return ServerInfo(
        model=model,
        max_model_len=context,
        version=one_line(version, api_key) if isinstance(version, str) else None,
        block_size=metrics.block_size,
        num_blocks=metrics.num_blocks,
        prefix_caching=metrics.prefix_caching,
        root=card["root"] if isinstance(card.get("root"), str) else None,
        vocab_size=positive(meta.get("n_vocab")),
        features=metrics.features(context),
        limits=configured_limits(_object(config)),
        models=tuple(cards),
        adapters=tuple(name for name, one in cards.items() if one.get("parent")),
    )


def read_counters(url: str, api_key: str | None = None, headers: Headers | None = None) -> dict[str, int]:
    """The totals in vLLM's or SGLang's /metrics."""
    return _metrics(Address.parse(url, headers), api_key).counters()


def is_ready(url: str) -> bool:
    """One quick look at a vLLM that is starting."""
    with suppress(*_NO_ANSWER):
        return _get(Address.parse(url), "/health", None, timeout_s=1)[0] == 200
    return False


def why_unhealthy(url: str, api_key: str | None = None, headers: Headers | None = None) -> str | None:
    """Why the server cannot serve, or None if it seems able to."""
    address = Address.parse(url, headers)
    try:
        if not _is_vllm(_model_cards(address, api_key)):
            return None  # SGLang and LiteLLM answer /health by generating
        status, _ = _get(address, "/health", api_key)
    except _Unserved as error:
        return error.reason
    except _NO_ANSWER:
        return None  # not every server has /health
    # vLLM's API server can outlive its engine. 501 only says that there is no such page.
    return f"{address.url}/health gives HTTP {status}" if status >= 500 and status != 501 else None


def _is_vllm(cards: dict[str, dict[str, Any]]) -> bool:
    return any(str(card.get("owned_by")).startswith("vllm") for card in cards.values())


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
        words = address.quoted(error_message(body, status), api_key)[:120]
        reason = f"{address.url}/v1/models gave no list of models (HTTP {status}: {words})"
        raise _Unserved(reason, "check --url")
    return {card["id"]: card for card in cards if isinstance(card, dict) and isinstance(card.get("id"), str)}


def _get(
    address: Address, path: str, api_key: str | None, timeout_s: float = _TIMEOUT_S
) -> tuple[int, bytes]:
    """`timeout_s` bounds the whole answer: a socket's own limit starts again with each byte."""
    kind = http.client.HTTPSConnection if address.tls else http.client.HTTPConnection
    with closing(kind(address.host, address.port, timeout=timeout_s)) as connection:
        connection.request("GET", address.prefix + path, headers=request_headers(address, api_key))
        sock, late = connection.sock, threading.Event()

        def hang_up() -> None:
            late.set()
            with suppress(OSError):
                socket.socket.shutdown(sock, socket.SHUT_RDWR)

        (timer := threading.Timer(timeout_s, hang_up)).start()
        try:
            with connection.getresponse() as response:
                return response.status, response.read(_MAX_BYTES)
        finally:
            timer.cancel()
            if late.is_set():
                raise TimeoutError("timed out")


def _optional(address: Address, path: str, api_key: str | None, timeout_s: float = _TIMEOUT_S) -> bytes:
    with suppress(*_NO_ANSWER):
        status, body = _get(address, path, api_key, timeout_s)
        return body if status == 200 else b""
    return b""


def _metrics(address: Address, api_key: str | None) -> Metrics:
    return Metrics(_optional(address, "/metrics", api_key).decode(errors="replace"))


def _object(body: bytes) -> dict[str, Any]:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
