"""Turn the body of an OpenAI-style response into a `Reply`. No I/O happens here."""

import json
from collections.abc import Callable
from operator import sub
from typing import Any

import msgspec

from replay.wire.reply import Fault, Reply

_DONE = b"data: [DONE]\n\n"
_MESSAGE_LIMIT = 1000
MAX_CHUNKS = 1 << 20
_MAX_CHARACTERS = 16 << 20


class _Delta(msgspec.Struct, gc=False):
    role: Any = None
    content: Any = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Any = None


class _Choice(msgspec.Struct, gc=False):
    text: str | None = None
    finish_reason: str | None = None
    delta: _Delta | None = None
    message: _Delta | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Any = None
    error: Any = None
    message: Any = None  # older vLLM and SGLang put an error's fields at the top level
    code: Any = None


_decode = msgspec.json.Decoder(_Event).decode


def fault_of(status: object) -> Fault:
    """Whether an HTTP status, or the code of an error inside a stream, would come again on a retry."""
    final = isinstance(status, int) and 300 <= status < 500 and status not in (408, 429)
    return "refused" if final else "server"


def error_message(body: bytes, status: int = 200) -> str:
    """The server's own words from an error body, in whichever of the usual shapes it has."""
    if 300 <= status < 400:
        return "redirects are not followed"
    text = body.decode(errors="replace").strip()
    try:
        return _words(json.loads(text))
    except (ValueError, RecursionError):
        return text


def one_line(message: str, secret: str | None = None) -> str:
    """Make a server's message fit to store and print: short, printable and without the API key."""
    if secret:
        message = message.replace(secret, "[API key]")
    short = " ".join(message.split())[:_MESSAGE_LIMIT]
    return "".join(character if character.isprintable() else "?" for character in short)


def _words(error: object) -> str:
    if isinstance(error, dict):
        for key in ("message", "error", "detail"):
            if error.get(key):
                return _words(error[key])
    return error if isinstance(error, str) else json.dumps(error)


def _count(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**31 else None


def _is_completion(payload: bytes) -> bool:
    """Some servers name every event, their chunks too."""
    try:
        event = _decode(payload)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    return bool(event.choices or event.usage or event.error)


def _text_of(content: object) -> str | None:
    if isinstance(content, list):
        texts = (part.get("text") for part in content if isinstance(part, dict))
        return "".join(text for text in texts if isinstance(text, str))
    return content if isinstance(content, str) else None


class StreamParser:
    """Fills `reply` from server-sent events. The result does not depend on where the bytes are cut."""

    def __init__(
        self, reply: Reply, keep_text: bool = False, on_first: Callable[[], object] | None = None
    ) -> None:
        self.reply = reply
        self.on_first = on_first  # the connection calls it once the stream has `begun`
        self.done = False  # [DONE] has arrived
        self.held = 0  # about how many bytes of an unfinished event are kept
        self._ended = False  # a finish reason or the closing usage has arrived
        self._events = 0
        self._times: list[float] = []  # of the chunks that may have carried tokens
        self._blanks: list[int] = []  # positions in _times of those with no text
        self._last_blank = False  # the finishing chunk is one of them
        self._text: list[str] | None = [] if keep_text else None
        self._reasoning: list[str] = []
        self._characters = 0  # in those two
        self._line: list[bytes] = []
        self._data: list[bytes] = []
        self._skip_lf = False
        self._is_error = False
        self._named = False  # the event in hand has a name of its own, such as ping
        self._flushing = False

    @property
    def begun(self) -> bool:
        """The first token has arrived."""
        return bool(self._times)

    @property
    def last_token_at(self) -> float:
        return self._times[-1] if self._times else 0.0

    @property
    def endless(self) -> bool:
        """More has come than any model writes in one answer."""
        return len(self._times) > MAX_CHUNKS or self._characters > _MAX_CHARACTERS

    def feed(self, data: bytes, now: float) -> None:
        """Take the next piece of the body, which arrived at `now`."""
        if self.done or not data:
            return
        between_events = not (self._line or self._data or self._is_error or self._named or self._skip_lf)
        if between_events and data.startswith(b"data: ") and data.endswith(b"\n\n"):
            # Nearly every read holds whole, plain events. Any other fails to decode and is read by line.
            payloads = data[6:].split(b"\n\ndata: ")
            done = data.endswith(_DONE) and len(payloads[-1]) == 8
            if done:
                payloads.pop()
            try:
                events = list(map(_decode, payloads))
            except (ValueError, msgspec.DecodeError, RecursionError):
                pass
            else:
                self._take(events, now)
                self.done = done
                return
        self._feed_lines(data, now)

    def finish(self, now: float, broken: str | None = None) -> Reply:
        """End the body. `broken` says how, if the connection failed before the response was over."""
        if (self._line or self._data) and not self.done:
            # Take a last event that lacks its blank line. Half an event means that the stream was cut.
            self._flushing = True
            self._feed_lines(b"\n\n\n", now)
        reply = self.reply
        if not self._events or not (self.done or (self._ended and broken is None)):
            how = broken or "the stream ended with no finish reason"
            self._fail("cut", f"truncated after {len(self._times)} chunks: {how}")
        times = self._token_times() if self._blanks else self._times
        if reply.completion_tokens == 0 and not (times or reply.finish_reason):
            # vLLM 0.26 drops an engine error that comes before the first token, and closes as if all is well.
            self._fail("server", "the server sent no token and no finish reason; its log may say why")
        if times:
            reply.first_token_at, reply.last_token_at = times[0], times[-1]
            reply.gaps_s = list(map(sub, times[1:], times))
        return self._close(now)

    def finish_unstreamed(self, body: bytes, now: float) -> Reply:
        """Read a response that came as one JSON object. It says nothing of when its tokens were made."""
        self._read_payload(body, now)
        if not (self._times or self._ended or self.reply.prompt_tokens is not None):
            self._fail("server", f"not a completion: {error_message(body)}")
        return self._close(now)

    def refuse(self, message: str) -> None:
        """Give up on the response, and let go of what is kept of it."""
        self._line, self._data = [], []
        if not self.done:
            self._fail("server", message)
            self._times, self._blanks, self._text = self._times[:1], [], None

    def _close(self, now: float) -> Reply:
        reply = self.reply
        if reply.finish_reason in ("abort", "error"):
            self._fail("server", f"the server ended the request with finish reason {reply.finish_reason!r}")
        reply.ended_at = now
        if self._text is not None:
            reply.text = "".join(self._text)
            reply.reasoning = "".join(self._reasoning) or None
        return reply

    def _token_times(self) -> list[float]:
        # vLLM sends special tokens and partial characters as chunks with no text, while other servers
        # send such chunks with no token behind them. The server's count tells which this was.
        tokens = self.reply.completion_tokens
        if tokens is None:
            empty = self._blanks[-1:] if self._last_blank else []
        elif tokens <= len(self._times) - len(self._blanks):
            empty = self._blanks
        else:
            empty = self._blanks[-1:] if self._last_blank and tokens < len(self._times) else []
        dropped = set(empty)
        return [time for position, time in enumerate(self._times) if position not in dropped]

    def _feed_lines(self, data: bytes, now: float) -> None:
        if self._skip_lf and data.startswith(b"\n"):
            data = data[1:]
        self._skip_lf = data.endswith(b"\r")
        self.held += len(data)
        lines = data.splitlines()  # on bytes this knows CR and LF alone, as the event format does
        rest = lines.pop() if lines and not data.endswith((b"\n", b"\r")) else None
        if lines and self._line:
            lines[0] = b"".join([*self._line, lines[0]])
            self._line.clear()
        for line in lines:
            if self.done:
                return
            self._read_line(line, now)
        if rest:
            self._line.append(rest)

    def _read_line(self, line: bytes, now: float) -> None:
        if line:
            field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if field in (b"data", b"error"):  # llama.cpp has used `error:` as a field
                self._data.append(value)
            if field == b"error" or (field == b"event" and value.strip() == b"error"):
                self._is_error = True
            elif field == b"event":
                self._named = value.strip() not in (b"", b"message")
            return
        payload = b"\n".join(self._data).strip()
        if self._is_error:
            self._fail("server", error_message(payload) or "the server sent an error event")
        elif payload == b"[DONE]":
            self.done = True
        elif payload and (not self._named or _is_completion(payload)):
            self._read_payload(payload, now)
        self._data.clear()
        self._is_error = self._named = False
        self.held = 0

    def _read_payload(self, payload: bytes, now: float) -> None:
        try:
            try:
                event = _decode(payload)
            except (ValueError, msgspec.DecodeError):
                # NaN log-probabilities, broken UTF-8 and lone surrogates are not worth losing a reply for.
                loose = json.loads(payload.decode(errors="replace"), parse_constant=lambda _: None)
                event = _decode(json.dumps(loose, ensure_ascii=False).encode(errors="replace"))
        except (ValueError, msgspec.DecodeError, RecursionError):
            if self._flushing:
                self._ended = False
            else:
                self._fail("server", f"unreadable response: {payload.decode(errors='replace')}")
        else:
            self._take([event], now)

    def _take(self, events: list[_Event], now: float) -> None:
        self._events += len(events)
        times, texts = self._times, self._text
        for event in events:
            choices = event.choices
            if choices:
                choice = choices[0]
                text = choice.text
                if text and choice.finish_reason is None:
                    times.append(now)
                    if texts is not None:
                        texts.append(text)
                        self._characters += len(text)
                else:
                    self._take_choice(choice, now)
            elif event.message and not event.error:
                self._fail(fault_of(event.code), _words(event.message))
            if event.usage:
                self._take_usage(event.usage, closing=not choices)
            if event.error:
                code = event.error.get("code") if isinstance(event.error, dict) else event.code
                self._fail(fault_of(code), _words(event.error))

    def _take_choice(self, choice: _Choice, now: float) -> None:
        text, reasoning, tool_calls = choice.text, None, None
        delta = choice.delta or choice.message
        if delta is not None:
            text = delta.refusal or _text_of(delta.content)
            reasoning = delta.reasoning or delta.reasoning_content
            tool_calls = delta.tool_calls
        finishing = bool(choice.finish_reason)
        if finishing:
            self.reply.finish_reason = choice.finish_reason
            self._ended = True
        if text or reasoning or tool_calls:
            self._times.append(now)
            if self._text is not None:
                self._text.append(text or "")
                self._reasoning.append(reasoning or "")
                self._characters += len(text or "") + len(reasoning or "")
        elif finishing or (text is not None and (delta is None or delta.role is None)):
            self._blanks.append(len(self._times))
            self._times.append(now)
            self._last_blank = finishing

    def _take_usage(self, usage: object, closing: bool) -> None:
        if not isinstance(usage, dict):
            return
        reply = self.reply
        details = usage.get("prompt_tokens_details")
        if (count := _count(usage.get("prompt_tokens"))) is not None:
            reply.prompt_tokens = count
        if (count := _count(usage.get("completion_tokens"))) is not None:
            reply.completion_tokens = count
            if not closing and len(self._times) == 1 and reply.first_tokens is None:
                reply.first_tokens = count or None
            self._ended |= closing and bool(self._times)
        if isinstance(details, dict) and (count := _count(details.get("cached_tokens"))) is not None:
            reply.cached_tokens = count

    def _fail(self, fault: Fault, message: str) -> None:
        if self.reply.error is None:  # the first fault is the cause of any that follow
            self.reply.fault, self.reply.error = fault, message
