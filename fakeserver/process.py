"""The process behind `fakeserver.loopback.Loopback`. Its events have the shape and size of vLLM's."""

import asyncio
import contextlib
import fcntl
import gc
import os
import resource
import socket
import struct
import sys
import time
from array import array
from collections import Counter, deque
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, cast

import httptools
import msgspec
import uvloop

from fakeserver.loopback import Behaviour, Setup

encode = msgspec.json.encode
HEAD = (
    b"HTTP/1.1 200 OK\r\nserver: loopback\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
END = b"0\r\n\r\n"
Step = tuple[float, bytes]  # seconds after the start, and what to write then


class Asked(msgspec.Struct, gc=False):
    model: str | None = None
    prompt: msgspec.Raw = msgspec.Raw(b"")
    messages: list[dict[str, Any]] = []
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    ignore_eos: bool | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    cache_salt: str | None = None
    seed: int | None = None


decode_request = msgspec.json.Decoder(Asked).decode


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


def event(payload: object) -> bytes:
    return chunk(b"data: %b\n\n" % encode(payload))


DONE = chunk(b"data: [DONE]\n\n")


def envelope(model: str, chat: bool, choices: list[dict[str, Any]]) -> dict[str, Any]:
    kind = "chat.completion.chunk" if chat else "text_completion"
    return {"id": "cmpl-0123456789abcdef", "object": kind, "created": 0, "model": model, "choices": choices}


@lru_cache(maxsize=256)
def token(model: str, field: str, text: str, finish: str | None = None) -> bytes:
    content = {"text": text} if field == "text" else {"delta": {field: text}}
    unused = dict.fromkeys(("logprobs", "stop_reason", "prompt_token_ids", "token_ids", "weight_versions"))
    choice = {"index": 0, **content, "finish_reason": finish, **unused}
    return event(envelope(model, field != "text", [choice]) | {"kv_transfer_params": None})


def response(status: int, payload: object, headers: dict[str, str] | None = None) -> bytes:
    body, kind = (
        (payload, "text/plain") if isinstance(payload, bytes) else (encode(payload), "application/json")
    )
    fields = {"content-type": kind, "content-length": str(len(body)), **(headers or {})}
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return f"HTTP/1.1 {status} Loopback\r\n{lines}\r\n".encode() + body


def error(code: int, message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "LoopbackError", "param": None, "code": code}}


class FakeServer:
    def __init__(self, settings: Setup) -> None:
        self.arrivals = array("d")
        self.seeds = array("q")
        self.bodies: list[bytes] = []
        self.headers: list[dict[str, str]] = []
        self.paces: list[tuple[float, float]] = []
        self.counts: Counter[str] = Counter()
        self.paths: Counter[str] = Counter()
        self.blocks: set[int] = set()
        self.waiting: deque[Peer] = deque()
        self.running = 0
        self.admitting = False
        self.configure(settings)

    def configure(self, settings: Setup) -> None:
        self.settings = settings
        self.tokenizer = None
        if settings.tokenizer:
            from tokenizers import Tokenizer

            self.tokenizer = Tokenizer.from_file(settings.tokenizer)

    def admit(self) -> None:
        """Start the waiting requests that `hold_until` and `slots` allow."""
        settings = self.settings
        if self.admitting or len(self.waiting) < settings.hold_until:
            return
        settings.hold_until, self.admitting = 0, True
        while self.waiting and (settings.slots is None or self.running < settings.slots):
            self.waiting.popleft().begin()
        self.admitting = False

    def behaviour(self, number: int, body: bytes) -> Behaviour:
        settings = self.settings
        changes = settings.script.get(number, {})
        for text, more in settings.when.items():
            if text.encode() in body:
                changes = more | changes
        return msgspec.structs.replace(settings, **changes) if changes else settings

    def prompt(self, request: Asked) -> list[Any]:
        prompt = msgspec.json.decode(request.prompt) if request.prompt else []
        if prompt and isinstance(prompt, list) and not isinstance(prompt[0], int):
            prompt = prompt[0]
        texts = [prompt] if isinstance(prompt, str) else []
        for message in request.messages:
            content = message.get("content") or ""
            parts = [{"text": content}] if isinstance(content, str) else content
            texts += [part.get("text", "image") for part in parts]
        if not texts:
            return prompt
        text = " ".join(texts)
        return self.tokenizer.encode(text).ids if self.tokenizer else text.split()

    def prompt_length(self, request: Asked) -> int:
        raw = bytes(request.prompt)
        return raw.count(b",") + 1 if raw[:1] == b"[" and raw[1:2].isdigit() else len(self.prompt(request))

    def cached(self, request: Asked) -> int:
        tokens, size = self.prompt(request), self.settings.block_size
        key, hits = hash((request.cache_salt, request.model)), 0
        for start in range(0, len(tokens) - size + 1, size):
            key = hash((key, *tokens[start : start + size]))
            if key in self.blocks:
                hits += 1
            self.blocks.add(key)
        return min(hits, (len(tokens) - 1) // size) * size

    def usage(self, request: Asked, how: Behaviour, prompt: int, output: int) -> dict[str, Any]:
        prompt += how.prompt_extra
        cached = self.cached(request) if how.cached in ("prefix", "hits only") else how.cached
        cached = prompt - 1 if cached == "transferred" else cached
        usage: dict[str, Any] = {"prompt_tokens": prompt, "completion_tokens": output}
        usage["total_tokens"] = prompt + output
        if cached != "absent" and (cached or how.cached != "hits only"):
            usage["prompt_tokens_details"] = None if cached == "null" else {"cached_tokens": cached}
        self.counts["prompt_tokens"] += prompt
        self.counts["generation_tokens"] += output
        self.counts["cached_tokens"] += cached if isinstance(cached, int) else 0
        return usage

    def answer(self, chat: bool, body: bytes, how: Behaviour) -> list[Step]:
        """Everything that is written for one request, and when."""
        model, limit = self.settings.model, self.settings.max_model_len or sys.maxsize
        if how.status != 200:
            return [(how.ttft_s, response(how.status, error(how.status, how.message), how.headers))]
        if how.events is not None:
            steps = [(at, chunk(text.encode())) for at, text in how.events]
            return [(0.0, HEAD), *steps, (steps[-1][0] if steps else 0.0, END)]
        if how.fault in ("reset", "close", "hang", "die") and how.after is None:
            return [(how.ttft_s, b"")]
        try:
            request = decode_request(body)
        except msgspec.DecodeError as fault:
            return [(0.0, response(400, error(400, str(fault))))]
        if request.seed is not None:
            self.seeds.append(request.seed)
        if request.model not in (None, model, *self.settings.adapters):
            return [(0.0, response(404, error(404, f"The model `{request.model}` does not exist.")))]
        prompt = self.prompt_length(request)
        if not 0 < prompt < limit:
            message = f"This model's maximum context length is {limit} tokens; the prompt has {prompt}."
            return [(0.0, response(400, error(400, message)))]

        output, finish = (
            min(request.max_completion_tokens or request.max_tokens or 16, limit - prompt),
            "length",
        )
        natural = 1 + how.reasoning_tokens if how.text is not None else how.natural_tokens
        if natural is not None and natural < output and not request.ignore_eos:
            output, finish = natural, "stop"
        if how.fault:
            output, finish = min(how.after or 0, output), "stop"
        usage = self.usage(request, how, prompt, output)
        text = " a" if how.text is None else how.text
        last = how.ttft_s + how.tpot_s * max(output - 1, 0)
        if not request.stream:
            whole = {"role": "assistant", "content": text * output} if chat else text * output
            choice = {"index": 0, "finish_reason": finish, "message" if chat else "text": whole}
            return [(last, response(200, envelope(model, chat, [choice]) | {"usage": usage}))]

        field = "content" if chat else "text"
        thoughts = min(how.reasoning_tokens, output) if chat else 0
        tokens = [token(model, how.reasoning_field, " a")] * thoughts
        tokens += [token(model, field, text)] * (output - thoughts)
        tail = b""
        if how.fault in (None, "short"):
            if output > thoughts:
                tokens[-1] = token(model, field, text, finish)
            else:
                tail = token(model, field, "", finish)
            if how.usage and (request.stream_options or {}).get("include_usage"):
                tail += event(envelope(model, chat, []) | {"usage": usage})
            tail += (DONE if how.done else b"") + END
        elif how.fault in ("error", "cut"):
            tail = event(error(how.code, how.message)) + DONE + END if how.fault == "error" else END
        head = HEAD + token(model, "role", "assistant") if chat else HEAD
        if not last:
            return [(0.0, b"".join([head, *tokens, tail]))]
        paced = [(how.ttft_s + how.tpot_s * index, data) for index, data in enumerate(tokens[:-1])]
        return [(0.0, head), *paced, (last, b"".join([*tokens[-1:], tail]))]

    def page(self, path: str, body: bytes) -> bytes:
        settings, counts = self.settings, self.counts
        if path == "/v1/models":
            card = {"id": settings.model, "object": "model", "max_model_len": settings.max_model_len}
            card |= {"root": settings.model, "owned_by": settings.owned_by}
            adapters = [card | {"id": name, "parent": settings.model} for name in settings.adapters]
            return response(200, {"object": "list", "data": [card, *adapters]})
        if path == "/version" and settings.version is not None:
            return response(200, {"version": settings.version})
        if path == "/metrics" and settings.metrics:
            labels: dict[str, Any] = {
                "block_size": settings.block_size,
                "num_gpu_blocks": settings.num_blocks,
            }
            labels |= {"enable_prefix_caching": True} | settings.cache_labels
            cache = ",".join(f'{name}="{value}"' for name, value in labels.items())
            samples = {
                f"cache_config_info{{{cache}}}": 1,
                "prompt_tokens_total": counts["prompt_tokens"],
                "generation_tokens_total": counts["generation_tokens"],
                "prompt_tokens_cached_total": counts["cached_tokens"],
                "prefix_cache_queries_total": counts["prompt_tokens"],
                "prefix_cache_hits_total": counts["cached_tokens"],
                "request_success_total": counts["finished"],
                "num_preemptions_total": 0,
                "num_requests_running": self.running,
                "num_requests_waiting": len(self.waiting),
            } | settings.samples
            return response(200, "".join(f"vllm:{name} {n}.0\n" for name, n in samples.items()).encode())
        if path == "/server_info?config_format=json" and settings.scheduler is not None:
            return response(200, {"vllm_config": {"scheduler_config": settings.scheduler}})
        if path == "/control/configure":
            self.configure(msgspec.json.decode(body, type=Setup))
            self.admit()
            return response(200, None)
        if path == "/control/arrivals":
            return response(200, self.arrivals.tolist())
        if path == "/control/seeds":
            return response(200, self.seeds.tolist())
        if path == "/control/bodies":
            return response(200, [msgspec.Raw(body) for body in self.bodies])
        if path == "/control/headers":
            return response(200, self.headers)
        if path == "/control/paces":
            return response(200, self.paces)
        if path == "/control/stats":
            names = ("finished", "open", "peak_open", "connections", "prompt_tokens", "generation_tokens")
            totals = {name: counts[name] for name in names} | {"requests": len(self.arrivals)}
            return response(200, totals | {"cpu_s": time.process_time(), "paths": self.paths})
        return response(settings.health, b"") if path == "/health" else response(404, {"detail": "Not Found"})


class Peer(asyncio.Protocol):
    """One client connection."""

    def __init__(self, server: FakeServer) -> None:
        self.server, self.loop = server, asyncio.get_running_loop()
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.parser: httptools.HttpRequestParser | None = httptools.HttpRequestParser(self)
        self.url = b""
        self.headers: dict[str, str] = {}
        self.timer: asyncio.TimerHandle | None = None
        self.steps: Iterator[Step] | None = None
        self.open = self.used = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, _: Exception | None) -> None:
        self.parser = None
        if self.timer:
            self.timer.cancel()
        if self.open:
            self.leave()

    def data_received(self, data: bytes) -> None:
        assert self.parser is not None
        self.parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode().lower()] = value.decode()

    def on_message_complete(self) -> None:
        now, server, counts = time.monotonic(), self.server, self.server.counts
        path, body, headers = self.url.decode(), b"".join(self.pieces), self.headers
        self.url, self.headers, given = b"", {}, headers.get("authorization", "")
        self.pieces.clear()
        if self.timer:
            self.timer.cancel()
        if not path.startswith("/control/"):
            server.paths[path] += 1
        key = server.settings.api_key
        if key and path.startswith("/v1") and given != f"Bearer {key}":
            self.transport.write(response(401, error(401, f"Incorrect API key: {given}")))
        elif path in ("/v1/completions", "/v1/chat/completions"):
            self.how = server.behaviour(len(server.arrivals), body)
            self.plan = server.answer(path == "/v1/chat/completions", body, self.how)
            server.arrivals.append(now)
            if server.settings.keep_bodies:
                server.bodies.append(body)
                server.headers.append(headers)
            if not self.used:
                counts["connections"] += 1
            counts["open"] += 1
            counts["peak_open"] = max(counts["peak_open"], counts["open"])
            self.open = self.used = True
            server.waiting.append(self)
            server.admit()
        else:
            self.transport.write(server.page(path, body))

    def begin(self) -> None:
        self.server.running += 1
        self.started, self.first_at = time.monotonic(), 0.0
        self.steps = iter(self.plan)
        self.write_due(b"")

    def write_due(self, data: bytes) -> None:
        if self.transport.is_closing() or self.steps is None:
            return
        elapsed = time.monotonic() - self.started
        if data and not self.first_at:
            self.first_at = elapsed
        for at, more in self.steps:
            if at > elapsed:
                self.transport.write(data)
                self.timer = self.loop.call_later(at - elapsed, self.write_due, more)
                return
            data += more
        self.transport.write(data)
        if self.how.tpot_s and len(self.plan) > 2:
            self.server.paces.append((self.first_at, (elapsed - self.first_at) / (len(self.plan) - 2)))
        self.end()

    def end(self) -> None:
        fault = self.how.fault
        if fault == "die":
            os._exit(1)
        if fault == "reset":
            linger = struct.pack("ii", 1, 0)
            self.transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            self.transport.abort()
        elif fault == "close":
            self.transport.close()
        elif fault != "hang":
            self.server.counts["finished"] += 1
            if (idle_s := self.server.settings.idle_close_s) is not None:
                self.timer = self.loop.call_later(idle_s, self.transport.close)
            self.leave()

    def leave(self) -> None:
        server = self.server
        server.counts["open"] -= 1
        if self.steps is None:
            server.waiting.remove(self)
        else:
            server.running -= 1
        self.open, self.steps = False, None
        server.admit()


async def serve(port: int) -> None:
    loop = asyncio.get_running_loop()
    server = FakeServer(msgspec.json.decode(sys.stdin.buffer.readline(), type=Setup))
    listener = socket.create_server(("127.0.0.1", port), backlog=65535)
    listener.setblocking(False)
    opening: set[asyncio.Task[Any]] = set()

    def accept_all() -> None:
        # libuv accepts one connection a turn, and that queue would show in the clients' TTFT.
        with contextlib.suppress(OSError):
            while True:
                task = loop.create_task(
                    loop.connect_accepted_socket(lambda: Peer(server), listener.accept()[0])
                )
                opening.add(task)
                task.add_done_callback(opening.discard)

    loop.add_reader(listener, accept_all)
    print(listener.getsockname()[1], flush=True)
    gc.disable()  # a collection would show as lag in the client under test
    await loop.run_in_executor(None, sys.stdin.buffer.read)  # ends when the parent does, however it ends
    os._exit(0)


if __name__ == "__main__":
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        # Growing the table of open files later would stop the server, and show as the client's lag.
        os.close(
            fcntl.fcntl(0, fcntl.F_DUPFD, min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 16) - 1)
        )
    with contextlib.suppress(KeyboardInterrupt):
        uvloop.run(serve(int(sys.argv[1])))
