"""JSON rows one at a time: from lines, from an array, or from objects spread over many lines."""

from __future__ import annotations

import codecs
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from traceio.common.errors import TraceError
from traceio.formats.record import BadRow
from traceio.parse import textfile
from traceio.parse.textfile import Block

MAX_DEPTH = 200
MAX_SESSION_BYTES = 512 << 20  # a line that holds a session repeats its block ids in every request

_SPREAD = re.compile(rb"\s*(?:\[\s*(?:\{|\]|$)|\{[ \t\r]*\n\s*\")")
_SESSION = re.compile(rb'\{.{0,4096}?"(?:requests|input_lens)": ?\[')
_OBJECT_LINE = re.compile(rb'^[ \t]*\{\s*(?:["\']|\}[ \t\r]*$)', re.MULTILINE)
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?')
_BETWEEN_ROWS = re.compile(r"[\s,\[\]\ufeff]*")
_PAGE = re.compile(r'\{\s*"data"\s*:\s*(?=\[)')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_decode = msgspec.json.Decoder().decode


def is_json(head: bytes) -> bool:
    """Whether text that starts so is JSON. A damaged first line must not hide that."""
    first_lines = b"\n".join(head.lstrip().split(b"\n", 3)[:3])
    return bool(
        head.lstrip().startswith((b"{", b"[[")) or _SPREAD.match(head) or _OBJECT_LINE.search(first_lines)
    )


def is_paged(head: bytes) -> bool:
    """Whether text starts as the page of an API does, with its rows in `data`."""
    return bool(_PAGE.match(head[:4096].decode(errors="replace").lstrip()))


def blocks(text: Iterator[bytes], name: str, paged: bool = False) -> Iterator[Block]:
    """The file's rows, each on one line. With `paged`, those inside each page."""
    head = next(text)
    whole = itertools.chain([head], text)
    if paged or _SPREAD.match(head):
        return _spread_rows(whole, name, paged)
    return textfile.line_blocks(whole, MAX_SESSION_BYTES if _SESSION.match(head) else None)


def too_deep(data: bytes) -> bool:
    if len(data) <= MAX_DEPTH or data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    steps = (
        1 if bracket in b"[{" else -1 for bracket in _STRING.sub(b"", data).translate(None, _NOT_BRACKETS)
    )
    return any(depth > MAX_DEPTH for depth in itertools.accumulate(steps))


def parse(line: bytes) -> dict[str, Any]:
    """The object on a line that is not blank."""
    if line == textfile.TOO_LONG:
        wider = f"{MAX_SESSION_BYTES >> 20} MiB where lines are whole sessions"
        raise BadRow("line too long", f"{textfile.TOO_LONG_MESSAGE} ({wider})")
    if too_deep(line):
        raise BadRow("nested too deeply", f"the row is nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        row = _decode(line)
    except (msgspec.DecodeError, ValueError):
        row = _parse_leniently(line)
    if not isinstance(row, dict):
        raise BadRow("not a JSON object", f"the row is {_excerpt(line)}, not a JSON object")
    return row


def _parse_leniently(line: bytes) -> Any:
    # The standard library also takes what Python itself writes: NaN, Infinity and lone surrogates.
    try:
        text = line.decode("utf-8-sig")
        return json.loads(text)
    except UnicodeDecodeError as error:
        if error.reason != "unexpected end of data":
            raise BadRow(
                "not UTF-8", f"byte {error.start + 1} is not UTF-8; save the file as UTF-8"
            ) from None
        problem = ""
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at').lower()} at column {error.pos + 1}"
        whole = line.endswith(b"\n") or error.msg == "Extra data" or text.rstrip().endswith("}")
        if whole or not text.lstrip().startswith("{"):
            raise BadRow("not JSON", f"{_excerpt(line)} is not JSON ({problem})") from None
    except ValueError:
        raise BadRow("not JSON", "the row holds a number of thousands of digits") from None
    raise BadRow("cut off", "the last line is cut off, as by an unfinished download or write")


def _excerpt(line: bytes) -> str:
    line = line.strip()
    return repr(line[:30].decode(errors="replace") + ("..." if len(line) > 30 else ""))


def _spread_rows(text: Iterable[bytes], name: str, paged: bool) -> Iterator[Block]:
    utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    decode = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
    buffer, number, retry_at, unclosed = "", 1, 0, 0
    in_page = past_rows = False
    for chunk in itertools.chain(text, [None]):
        buffer += utf8.decode(chunk or b"", chunk is None)
        if chunk is not None and len(buffer) < retry_at:
            continue
        numbers, lines, at, problem = [], [], 0, None
        while True:
            gap = _BETWEEN_ROWS.match(buffer, at)[0]  # type: ignore[index]
            at, number = at + len(gap), number + gap.count("\n")
            unclosed += gap.count("[") - gap.count("]")
            past_rows |= in_page and "]" in gap
            if at == len(buffer):
                break
            if paged and not in_page and (start := _PAGE.match(buffer, at)):
                at, number, in_page = start.end(), number + start[0].count("\n"), True
                continue
            if past_rows and buffer[at] != '"' and buffer[at] != "{":  # the page's other keys hold no rows
                in_page = past_rows = buffer[at] != "}"
                at += 1
                continue
            try:
                end = at + 1 if unclosed > MAX_DEPTH else decode(buffer, at)[1]
            except json.JSONDecodeError as error:
                # How deep the decoder goes before it gives up depends on the Python version.
                if too_deep(buffer[at : error.pos].encode(errors="surrogateescape")):
                    unclosed = MAX_DEPTH + 1
                # Only an error at the very end, or in a string that reaches it, can be mended by more text.
                elif error.pos < len(buffer.rstrip()) - 12 and not error.msg.startswith("Unterminated"):
                    line = number + buffer.count("\n", at, error.pos)
                    problem = (
                        f"line {line}: the JSON is broken ({error.msg.lower()}), so no later row can be found"
                    )
                elif len(buffer) - at > textfile.MAX_LINE_BYTES:
                    problem = f"line {number}: the row is {textfile.PAST_THE_LIMIT}"
                if unclosed <= MAX_DEPTH:
                    break
            except RecursionError:
                unclosed = MAX_DEPTH + 1
            if unclosed > MAX_DEPTH:
                problem = f"line {number}: the row is nested deeper than the limit of {MAX_DEPTH} levels"
                break
            if not past_rows:
                numbers.append(number)
                lines.append(buffer[at:end].replace("\n", " ").encode(errors="surrogateescape") + b"\n")
            at, number = end, number + buffer.count("\n", at, end)
        buffer = buffer[at:]
        retry_at = min(2 * len(buffer), textfile.MAX_LINE_BYTES + 1)
        if chunk is None and not problem and (buffer or unclosed > 0 or in_page):
            numbers.append(number)
            lines.append(b"{")  # reads as the cut-off row that it stands for
        if lines:
            yield Block(numbers, b"".join(lines))
        if problem:
            raise TraceError(f"{name}, {problem}.")
