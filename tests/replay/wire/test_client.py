"""The client and the probe against real sockets."""

import asyncio
import http.server
import socket
import ssl
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from replay.sending.loop import run_sync
from replay.wire.client import STREAMING, Client
from replay.wire.endpoint import (
    KEY_VARIABLES,
    Address,
    api_key,
    describe_key,
    probe,
    read_counters,
    warn_of_foreign_key,
    why_unhealthy,
)
from traceio.common.errors import TraceError

WIRE = Path(__file__).parent / "captures"
BODY = {"prompt": [1, 2, 3], "max_tokens": 4, **STREAMING}
STREAM = (WIRE / "vllm-0.35.0/stream_usage.sse").read_bytes()


def send(url, count=1, between=lambda: None, **options):
    async def go():
        replies = []
        async with Client(url, **options) as client:
            for _ in range(count):
                replies.append(await client.send("completions", BODY, keep_text=True))
                between()
        return replies

    return run_sync(go())


@contextmanager
def canned(answer, tls=None):
    """A server that writes `answer(path)` as it is, then closes the connection."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.wfile.write(answer(self.path))

        do_POST = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http{'s' if tls else ''}://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture
def dead_url():
    with socket.socket() as held:  # bound and not listening, so no other process can take the port
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"


def test_requests_in_turn_share_one_connection(loopback):
    server = loopback(cached=2, ttft_s=0.02, tpot_s=0.01)
    for reply in send(server.url + "/v1/", 3):
        assert (reply.error, reply.text, reply.http_status) == (None, " a a a a", 200)
        assert (reply.prompt_tokens, reply.completion_tokens, reply.cached_tokens) == (3, 4, 2)
        assert reply.sent_at + 0.018 < reply.first_token_at <= reply.last_token_at <= reply.ended_at
        assert sum(reply.gaps_s) == pytest.approx(reply.last_token_at - reply.first_token_at)
    assert server.stats()["connections"] == 1
    assert server.bodies() == [BODY] * 3


@pytest.mark.parametrize(
    ("behaviour", "fault", "words"),
    [
        ({"status": 429}, "server", "HTTP 429: scripted fault"),
        ({"status": 503}, "server", "HTTP 503: scripted fault"),
        ({"status": 400}, "refused", "HTTP 400: scripted fault"),
        ({"status": 307, "headers": {"location": "/v1/completions"}}, "refused", "not followed"),
        ({"fault": "reset"}, "cut", "reset"),
        ({"fault": "close"}, "cut", "closed"),
        ({"fault": "reset", "after": 2}, "cut", "after 2 chunks"),  # with data, a reset may read as a close
        ({"fault": "close", "after": 2}, "cut", "after 2 chunks"),
        ({"fault": "cut", "after": 2}, "cut", "no finish reason"),
        ({"fault": "error", "after": 2}, "server", "scripted fault"),
        ({"fault": "hang"}, "timeout", "after 1 s"),
        ({"tpot_s": 0.6}, "timeout", "after 1 s"),
    ],
)
def test_a_fault_is_a_reply_and_is_not_retried(loopback, behaviour, fault, words):
    server = loopback(script={1: behaviour})
    before, reply, after = send(server.url, 3, timeout_s=1)
    assert (before.error, reply.fault, after.error) == (None, fault, None)
    assert words in reply.error
    assert reply.sent_at <= reply.ended_at
    assert server.stats()["requests"] == 3


def test_a_request_that_crosses_an_idle_close_is_sent_again_once(loopback):
    server = loopback(idle_close_s=0.01)
    # Sleeping in the loop's thread keeps the client from hearing of the close before it writes.
    replies = send(server.url, 3, between=lambda: time.sleep(0.3))
    assert [reply.error for reply in replies] == [None] * 3
    assert server.stats()["requests"] == server.stats()["connections"] == 3


@pytest.mark.parametrize("fault", ["reset", "close"])
def test_a_request_that_the_server_took_after_a_pause_is_not_sent_again(loopback, fault):
    server = loopback(script={1: {"fault": fault}})
    pauses = iter([1.1, 0])
    assert [reply.fault for reply in send(server.url, 2, lambda: time.sleep(next(pauses)))] == [None, "cut"]
    assert server.stats()["requests"] == 2


def test_a_server_that_dies_is_a_cut_and_then_unreachable(loopback):
    server = loopback(script={1: {"fault": "die", "after": 2}})

    def let_it_die():
        if server.process.poll() is None and next(turn):
            server.process.wait()

    turn = iter(range(3))
    assert [reply.fault for reply in send(server.url, 3, let_it_die)] == [None, "cut", "unreachable"]


def test_cancelling_a_request_closes_its_connection(loopback):
    server = loopback(fault="hang", after=1)

    async def go():
        async with Client(server.url) as client:
            task = asyncio.create_task(client.send("completions", BODY))
            while not server.stats()["open"]:
                await asyncio.sleep(0.01)
            task.cancel()
            while server.stats()["open"]:
                await asyncio.sleep(0.01)
            return task.cancelled()

    assert run_sync(asyncio.wait_for(go(), 20))


def test_spare_connections_carry_no_request_until_they_are_used(loopback):
    server = loopback()

    async def go():
        async with Client(server.url) as client:
            await client.connect(3)
            assert server.stats()["paths"] == {}
            return await client.send("chat", {"messages": [{"role": "user", "content": "a b"}], **STREAMING})

    assert asyncio.run(go()).prompt_tokens == 2


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("0.5", 0.5), ("Sun, 06 Nov 1994 08:49:37 GMT", 0), ("soon", None), ("-1", None)],
)
def test_retry_after_is_read_in_seconds(loopback, header, seconds):
    assert send(loopback(status=429, headers={"Retry-After": header}).url)[0].retry_after_s == seconds


@pytest.mark.parametrize(
    ("variable", "url", "warned"),
    [
        ("OPENAI_API_KEY", "https://api.openai.com/v1", False),
        ("OPENAI_API_KEY", "https://api.openai.com.example", True),
        ("OPENAI_API_KEY", None, False),
        ("VLLM_API_KEY", "https://llm.example", False),
    ],
)
def test_openais_key_is_warned_of_on_other_hosts(monkeypatch, capsys, variable, url, warned):
    """Neither function opens a connection."""
    for name in KEY_VARIABLES:
        monkeypatch.setenv(name, "sk-hush" if name == variable else "")
    warn_of_foreign_key(url)
    assert ("not OpenAI's" in capsys.readouterr().err) == warned
    assert variable in describe_key(url)


def test_the_key_is_sent_and_never_shown(loopback):
    server = loopback(api_key="sk-right")
    assert send(server.url, api_key="sk-right")[0].error is None
    assert send(server.url, api_key="sk-wrong")[0].error == "HTTP 401: Incorrect API key: Bearer [API key]"
    for call in (
        lambda: probe(server.url, "sk-wrong"),
        lambda: Client(server.url, "sk-wrong\r\nX: y"),
        lambda: probe(server.url.replace("//", "//me:sk-wrong@")),
    ):
        with pytest.raises(TraceError, match="key") as caught:
            call()
        assert "sk-wrong" not in str(caught.value)


def test_the_key_comes_from_the_first_variable_that_is_set(monkeypatch):
    for name in KEY_VARIABLES:
        monkeypatch.setenv(name, "")
    assert api_key() is None
    monkeypatch.setenv("OPENAI_API_KEY", "b")
    monkeypatch.setenv("VLLM_API_KEY", "a\n")
    assert api_key() == "a"


@pytest.mark.parametrize(
    ("answer", "fault", "tokens"),
    [
        (b"HTTP/1.0 200 OK\r\n\r\n" + STREAM, None, 3),
        (b"HTTP/1.0 200 OK\r\n\r\n" + STREAM.removesuffix(b"data: [DONE]\n\n"), None, 3),
        (b"HTTP/1.0 200 OK\r\n\r\n" + STREAM[:400], "cut", None),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 200 OK\r\nConnection: close\r\n\r\n" + STREAM, None, 3),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n" + STREAM[:400], "cut", None),
        (b"HTTP/1.0 200 OK\r\n\r\n" + (WIRE / "vllm-0.35.0/chat.json").read_bytes(), None, 3),
        (b'HTTP/1.0 200 OK\r\n\r\n{"error": {"message": "no", "code": 400}}', "refused", None),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>Sign in</html>", "server", None),
        (b"HTTP/1.0 502 Bad Gateway\r\n\r\n", "server", None),
        (b"not HTTP at all\r\n", "cut", None),
    ],
    ids=range(10),
)
def test_other_servers_ways_of_answering(answer, fault, tokens):
    with canned(lambda _: answer) as url:
        assert [(reply.fault, reply.completion_tokens) for reply in send(url, 2)] == [(fault, tokens)] * 2


def test_https_checks_the_certificate(tmp_path, monkeypatch):
    pem = tmp_path / "server.pem"
    make = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*make.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    answer = b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(STREAM), STREAM)
    with canned(lambda _: answer, context) as url:
        assert "certificate" in send(url)[0].error
        monkeypatch.setenv("SSL_CERT_FILE", str(pem))
        assert [reply.completion_tokens for reply in send(url, 2)] == [3, 3]


def test_a_dead_engine_behind_a_live_server_is_unhealthy(loopback):
    server = loopback(health=404)
    assert why_unhealthy(server.url) is None
    server.configure(health=503)
    assert why_unhealthy(server.url) == f"{server.url}/health gives HTTP 503"


def test_a_missing_server_is_named_by_every_call(dead_url):
    assert why_unhealthy(dead_url) == f"cannot reach {dead_url}: Connection refused"
    assert send(dead_url)[0].error == f"cannot connect to {dead_url}: Connection refused"
    assert read_counters(dead_url) == {}
    with pytest.raises(TraceError, match=r"cannot reach .* check --url"):
        probe(dead_url)


@pytest.mark.parametrize(
    ("given", "root"),
    [
        ("localhost:8000", "http://localhost:8000"),
        ("http://[::1]:8000/v1/", "http://[::1]:8000"),
        ("https://localhost/team/v1/chat/completions", "https://localhost/team"),
    ],
)
def test_an_address_is_the_servers_root(given, root):
    assert Address.parse(given).url == root


@pytest.mark.parametrize("given", ["", "ftp://localhost", "http://localhost:port", "http://a b", "http://["])
def test_a_bad_address_is_refused(given):
    with pytest.raises(TraceError, match="not a server's address"):
        Address.parse(given)


def captured(folder):
    def answer(path):
        name = {"/v1/models": "models.json", "/version": "version.json", "/metrics": "metrics_excerpt.txt"}
        file = WIRE / folder / name.get(path, "none")
        return b"HTTP/1.0 200 OK\r\n\r\n" + file.read_bytes() if file.exists() else b"HTTP/1.0 404 No\r\n\r\n"

    return canned(answer)


def test_probing_vllm():
    with captured("vllm-0.35.0") as url:
        info, counters = probe(url), read_counters(url)
        with pytest.raises(TraceError, match="does not serve 'other'; it serves HuggingFaceTB/"):
            probe(url, model="other")
    assert (info.model, info.max_model_len, info.version) == (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        512,
        "0.35.0",
    )
    assert (info.block_size, info.num_blocks, info.prefix_caching) == (16, 40, True)
    assert counters == {
        "prompt_tokens": 2859,
        "generation_tokens": 576,
        "cached_tokens": 928,
        "prefix_cache_hits": 928,
        "preemptions": 0,
        "requests": 84,
    }


def test_probing_a_server_without_version_or_metrics():
    with captured("llama-server-b9222") as url:
        info, counters = probe(url), read_counters(url)
    assert (info.max_model_len, info.vocab_size, info.version, info.block_size) == (512, 49152, None, None)
    assert counters == {}


@pytest.mark.vllm
def test_the_real_vllm(vllm_url):
    info = probe(vllm_url)

    async def go():
        async with Client(vllm_url) as client:
            body = {"model": info.model, "max_tokens": 3, "ignore_eos": True, **STREAMING}
            prompts = ([1000, 1001], [10**7], [1000] * (info.max_model_len + 1))
            return [await client.send("completions", body | {"prompt": prompt}) for prompt in prompts]

    good, bad_id, too_long = run_sync(go())
    assert (good.error, good.prompt_tokens, good.completion_tokens, good.cached_tokens) == (None, 2, 3, 0)
    assert (bad_id.fault, too_long.fault, too_long.http_status) == ("refused", "refused", 400)
    assert "out of vocabulary" in bad_id.error


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_table_of_open_files_is_grown_before_the_first_request():
    program = """
import asyncio, pathlib
from replay.wire.client import Client
async def size():
    async with Client("127.0.0.1:1") as client:
        status = pathlib.Path("/proc/self/status").read_text()
        assert int(status.split("FDSize:")[1].split()[0]) >= min(client._file_limit, 65536)
asyncio.run(size())
"""
    subprocess.run([sys.executable, "-c", program], check=True)
