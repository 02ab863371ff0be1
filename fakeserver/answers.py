"""What the fake server answers, and its counts. Its events have the shape and size of vLLM's."""

import sys
import time
from array import array
from collections import Counter, deque
from functools import lru_cache
from typing import Any, Protocol

import msgspec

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


class Waiting(Protocol):
    def begin(self) -> None: ...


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
        self.waiting: deque[Waiting] = deque()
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
