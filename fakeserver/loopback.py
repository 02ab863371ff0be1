"""A fake OpenAI-style server on 127.0.0.1, in its own process, for the benchmarks and the fault tests.

    with Loopback(ttft_s=0.1, script={3: {"status": 429}}) as server:
        ...  # send to server.url
        server.arrivals(), server.bodies(), server.stats()

It generates nothing: every token is " a", and a text prompt counts one token a word unless a tokenizer
is given. `process.py` is the other end.
"""

import http.client
import json
import subprocess
import sys
from pathlib import Path
from typing import Any, Literal, Self

import msgspec

ScriptedFault = Literal[
    "reset",  # reset the connection
    "close",  # close it in the middle of the HTTP response
    "cut",  # end the HTTP response properly, with no finish reason, usage or [DONE]
    "short",  # end everything properly, with too few tokens
    "error",  # send an error event with `code` and `message`, then [DONE]
    "hang",  # send nothing more
    "die",  # end the server's process
]


class Behaviour(msgspec.Struct, forbid_unknown_fields=True):
    """How one generation request is answered."""

    ttft_s: float = 0.0
    tpot_s: float = 0.0
    status: int = 200  # any other is sent with `message` in vLLM's error body
    message: str = "scripted fault"
    headers: dict[str, str] = {}  # sent with that status
    fault: ScriptedFault | None = None
    after: int | None = None  # tokens before the fault; with None not even the HTTP headers precede it
    code: int = 500
    usage: bool = True
    done: bool = True  # end with [DONE]
    # "prefix" is a cache that never evicts. "hits only" is the same with no count for a miss, as in SGLang,
    # and "transferred" is all but one token, as after a disaggregated prefill.
    cached: int | Literal["absent", "null", "prefix", "hits only", "transferred"] = 0
    prompt_extra: int = 0  # added to the reported prompt tokens
    natural_tokens: int | None = None  # where a reply stops by itself, unless `ignore_eos` is sent
    text: str | None = None  # the whole output, sent as one token
    reasoning_tokens: int = 0  # in chat, this many leading tokens go in `reasoning_field`
    reasoning_field: str = "reasoning"
    events: list[tuple[float, str]] | None = None  # (seconds after arrival, text): the exact body to stream


class Setup(Behaviour):
    """The server as a whole, and its default behaviour."""

    model: str = "loopback"
    adapters: list[str] = []  # more models, each with cached blocks of its own
    max_model_len: int | None = 131072  # a longer prompt is a 400, and output is shortened to fit, as in vLLM
    version: str | None = "loopback"  # None: /version is a 404
    owned_by: str = "vllm"
    metrics: bool = True
    cache_labels: dict[str, Any] = {}  # more labels of vllm:cache_config_info
    samples: dict[str, int] = {}  # more of vLLM's metrics, or fixed values for the usual ones
    scheduler: dict[str, Any] | None = None  # the scheduler_config in /server_info; None: it is a 404
    health: int = 200  # the status of /health
    block_size: int = 16
    num_blocks: int = 1_000_000
    tokenizer: str | None = None  # a tokenizer.json, to count text prompts
    api_key: str | None = None
    keep_bodies: bool = False
    hold_until: int = 0  # answer nothing until this many generation requests are waiting
    slots: int | None = None  # serve this many at once and queue the rest, as an overloaded engine does
    idle_close_s: float | None = None
    script: dict[int, dict[str, Any]] = {}  # changes to the behaviour, by a request's number from 0
    when: dict[str, dict[str, Any]] = {}  # and for requests whose body holds the given text


class Loopback:
    """Starts the server with the given `Setup`, and reads what it recorded."""

    def __init__(self, port: int = 0, **settings: Any) -> None:
        self._settings = settings
        encoded = msgspec.json.encode(Setup(**settings))
        command = [sys.executable, "-m", "fakeserver.process", str(port)]
        root = Path(__file__).resolve().parent.parent
        self.process = subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdin is not None and self.process.stdout is not None
        self.process.stdin.write(encoded + b"\n")
        self.process.stdin.flush()
        with self.process.stdout as output:
            line = output.readline()
        if not line:
            self.stop()
            raise RuntimeError("the loopback server did not start")
        self.port = int(line)
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        assert self.process.stdin is not None
        self.process.stdin.close()

    def configure(self, **changes: Any) -> None:
        """Change some settings. Records, request numbers and the cache are kept."""
        self._settings = self._settings | changes
        self._call("configure", msgspec.json.encode(Setup(**self._settings)))

    def arrivals(self) -> list[float]:
        """When each generation request had fully arrived, on the machine's `time.monotonic()` clock."""
        return self._call("arrivals")

    def seeds(self) -> list[int]:
        """Of the requests that had one, in arrival order. They tell requests apart at no cost."""
        return self._call("seeds")

    def bodies(self) -> list[dict[str, Any]]:
        """The generation requests in arrival order. Needs `keep_bodies`."""
        return self._call("bodies")

    def headers(self) -> list[dict[str, str]]:
        """Those of each generation request, with names in small letters. Needs `keep_bodies`."""
        return self._call("headers")

    def paces(self) -> list[tuple[float, float]]:
        """For each finished paced stream, the TTFT and TPOT in seconds that the server really kept."""
        return self._call("paces")

    def stats(self) -> dict[str, Any]:
        """Counts of requests, finished, open, peak_open, connections and tokens; cpu_s; paths asked for."""
        return self._call("stats")

    def _call(self, name: str, body: bytes = b"") -> Any:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        try:
            connection.request("POST", f"/control/{name}", body)
            return json.loads(connection.getresponse().read())
        finally:
            connection.close()
