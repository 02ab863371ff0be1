"""OpenTelemetry's GenAI spans: OTLP JSON, and flat spans alone or in a list."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from traceio.formats import calls
from traceio.formats.record import Format, NoRequest, Reading, Records, Unfolded, each
from traceio.values import coerce

# Spans are written as they end, so those of one call lie close together.
WINDOW_SPANS, WINDOW_TEXT = 10_000, 32 << 20
_MAX_DEPTH = 64

_INPUT, _OUTPUT = "gen_ai.usage.input_tokens", "gen_ai.usage.output_tokens"
_READ, _WRITTEN = "gen_ai.usage.cache_read.input_tokens", "gen_ai.usage.cache_creation.input_tokens"
_MODEL, _SESSION, _USER = "gen_ai.request.model", "gen_ai.conversation.id", "user.id"
_PARAMETERS = {name: f"gen_ai.request.{name}" for name in coerce.PARAMETERS}
_OTHER_NAMES = {
    "gen_ai.usage.prompt_tokens": _INPUT,
    "gen_ai.usage.completion_tokens": _OUTPUT,
    "gen_ai.usage.cache_read_input_tokens": _READ,
    "gen_ai.usage.input_tokens.cached": _READ,
    "gen_ai.usage.cache_creation_input_tokens": _WRITTEN,
    "gen_ai.response.model": _MODEL,
    "session.id": _SESSION,
    "enduser.id": _USER,
    "llm.user": _USER,
    "llm.request.type": "gen_ai.operation.name",
}
_TEXTS = (
    "gen_ai.input.",
    "gen_ai.output.",
    "gen_ai.prompt",
    "gen_ai.completion",
    "gen_ai.system_",
    "gen_ai.tool.",
)
_GENERATES = {"chat", "generate", *calls.LITELLM_GENERATES}
_AGENT, _OUTER = "agent or tool span", "outer span of a call"


@dataclass(slots=True)
class _Span:
    key: tuple[Any, Any]  # of its trace, and its own
    parent: tuple[Any, Any]
    row: dict[str, Any]
    reason: str | None  # why it is no request
    wraps_work: bool  # an agent or a tool: what lies inside it is not the call that lies outside


def _plain(value: Mapping[str, Any]) -> Any:
    """An OTLP value, which is an object whose one key names its type."""
    for kind, held in value.items():
        if kind == "intValue":
            return int(held)
        if kind == "arrayValue":
            return list(map(_plain, held.get("values", ())))
        return _attributes(held.get("values")) if kind == "kvlistValue" else held
    return None


def _attributes(given: Any) -> dict[str, Any]:
    given = coerce.structure(given) or {}
    if isinstance(given, list):
        return {pair["key"]: _plain(pair.get("value") or {}) for pair in given}
    return dict(given)


def _spans(record: dict[str, Any]) -> Iterator[_Span | NoRequest]:
    named = {coerce.fold(key): value for key, value in record.items()}
    if "resourcespans" in named:
        for resource in named["resourcespans"]:
            shared = _attributes(resource.get("resource", {}).get("attributes"))
            for scope in resource.get("scopeSpans", ()):
                yield from (_span(span, shared) for span in scope.get("spans", ()))
    elif "resourcemetrics" in named or "resourcelogs" in named:
        yield NoRequest("metrics or logs")
    elif "spans" in named:
        shared = {_SESSION: named.get("session_id")}
        yield from (_span(span, shared) for span in coerce.structure(named["spans"]))
    else:
        yield _span(named, {})


def _span(span: Mapping[str, Any], shared: Mapping[str, Any]) -> _Span:
    own = _attributes(span.get("attributes"))
    for other, usual in _OTHER_NAMES.items():
        if other in own and own.get(usual) is None:
            own[usual] = own.pop(other)
    if "startTimeUnixNano" in span:
        trace, name, parent = span.get("traceId"), span.get("spanId"), span.get("parentSpanId")
        row = {"start_time_ns": span["startTimeUnixNano"], "end_time_ns": span.get("endTimeUnixNano")}
    else:
        ids = calls.as_object(span.get("context")) or span
        trace, name = ids.get("trace_id"), ids.get("span_id")
        parent = span.get("parent_span_id") or span.get("parent_id")
        row = {"start_time": span["start_time"], "end_time": span.get("end_time")}
        resource = span.get("resource_attributes") or calls.as_object(span.get("resource")).get("attributes")
        shared = {**shared, **_attributes(resource)}
    operation = str(own.get("gen_ai.operation.name") or "").strip().lower()
    reason = _reason(operation, str(span.get("name")).lower(), own)
    if reason not in (None, calls.CACHE_HIT):  # a hit still shows that the span around it reached no model
        row = {label: own[label] for label in (_SESSION, _USER) if label in own}
    else:
        status = coerce.structure(span.get("status"))
        code = status.get("code", status.get("status_code")) if isinstance(status, dict) else status
        failed = coerce.integer(code) == 2 or "ERROR" in str(code).upper() or bool(own.get("error.type"))
        # A name with no dot is not OpenTelemetry's, and could be taken for one of a role's usual names.
        row |= {k: v for k, v in {**shared, **own}.items() if "." in k and not k.startswith(_TEXTS)}
        row |= {"span_id": name, "status": not failed, "body": _request(own)}
    return _Span((str(trace), str(name)), (str(trace), parent and str(parent)), row, reason, reason == _AGENT)


def _reason(operation: str, name: str, attributes: Mapping[str, Any]) -> str | None:
    if "embed" in (operation or name):
        return calls.EMBEDDING
    if calls.as_object(attributes.get("hidden_params")).get("cache_key"):  # LiteLLM sets it on a hit
        return calls.CACHE_HIT
    if any(word in operation for word in ("agent", "tool", "workflow")):
        return _AGENT
    if operation:
        return None if operation in _GENERATES else calls.OTHER
    return None if attributes.keys() & {_INPUT, _OUTPUT, _MODEL} else calls.OTHER


def _request(attributes: Mapping[str, Any]) -> str | None:
    messages = coerce.structure(attributes.get("gen_ai.input.messages"))
    if not messages or not isinstance(messages, list):  # an attribute past its length limit is cut
        return None
    if system := coerce.structure(attributes.get("gen_ai.system_instructions")):
        messages = [{"role": "system", "parts" if isinstance(system, list) else "content": system}, *messages]
    tools = coerce.structure(attributes.get("gen_ai.tool.definitions")) or []
    try:
        request = {"messages": [turn for message in messages for turn in _turns(message)]}
        return calls.whole_request(request | ({"tools": list(map(_tool, tools))} if tools else {}))
    except (KeyError, TypeError, AttributeError):  # a part that has no form in a chat request
        return None


def _tool(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    if "function" in tool:
        return tool
    return {"type": tool["type"], "function": {key: value for key, value in tool.items() if key != "type"}}


def _turns(message: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A message of typed parts as the chat API's messages."""
    if "parts" not in message:
        yield message
        return
    parts: dict[str, list[Any]] = {"text": [], "tool_call": [], "tool_call_response": [], "reasoning": []}
    for part in message["parts"]:
        parts[part["type"]].append(part)
    for part in parts["tool_call_response"]:
        yield {"role": "tool", "tool_call_id": part.get("id"), "content": coerce.text(part["response"])}
    texts = [{"type": "text", "text": part["content"]} for part in parts["text"]]
    turn = {"role": message["role"], "content": texts[0]["text"] if len(texts) == 1 else texts or None}
    for part in parts["tool_call"]:
        function = {"name": part["name"], "arguments": coerce.text(part.get("arguments") or {})}
        turn.setdefault("tool_calls", []).append(
            {"id": part.get("id"), "type": "function", "function": function}
        )
    if texts or parts["tool_call"]:
        yield turn


def _above(span: _Span, by_key: Mapping[Any, _Span]) -> list[_Span]:
    """Its ancestors that are at hand, the nearest first."""
    above = [span]
    while len(above) < _MAX_DEPTH and (outer := by_key.get(above[-1].parent, span)) is not span:
        above.append(outer)
    return above[1:]


def _relate(spans: Sequence[_Span]) -> None:
    """Hand labels down, and keep only the innermost of the spans that record one call."""
    by_key = {span.key: span for span in spans}
    generations = [(span, _above(span, by_key)) for span in spans if "status" in span.row]
    inside: dict[Any, list[_Span]] = {}
    for span, above in sorted(generations, key=lambda pair: len(pair[1])):
        for outer in above:
            _inherit(span, outer, _SESSION, _USER)
        nearest = next((outer for outer in above if "status" in outer.row or outer.wraps_work), None)
        if nearest and not nearest.wraps_work:
            inside.setdefault(nearest.key, []).append(span)
    inside = {key: inner for key, inner in inside.items() if _repeats(by_key[key], inner)}
    for key, inner in inside.items():
        one_reply = len({span.key for span in inner if span.row["status"]}) <= 1
        for span in inner:
            _inherit(span, by_key[key], _MODEL)
            if one_reply:
                counts = (_INPUT, _OUTPUT, _READ) if span.row["status"] else ()
                _inherit(span, by_key[key], "body", *_PARAMETERS.values(), *counts)
    for span, _ in generations:
        if span.key in inside:
            span.reason = _OUTER


def _inherit(span: _Span, outer: _Span, *names: str) -> None:
    for name in names:
        if span.row.get(name) is None and outer.row.get(name) is not None:
            span.row[name] = outer.row[name]


def _repeats(outer: _Span, inner: Sequence[_Span]) -> bool:
    """Whether a span records the same call as those under it. A gateway may lengthen the prompt."""

    def agree(name: str) -> bool:
        own, *counts = (coerce.integer(span.row.get(name)) for span in (outer, *inner))
        known = [count for count in counts if count is not None]
        return own is None or not known or own in (*known, sum(known))

    if agree(_INPUT):
        return True
    # A library may start its next call under the last one, which has ended by then.
    end = _instant(outer, "end_time")
    return agree(_OUTPUT) and not (end and all((_instant(span, "start_time") or 0) >= end for span in inner))


def _instant(span: _Span, name: str) -> int | None:
    try:
        return coerce.integer(span.row.get(f"{name}_ns")) or coerce.instant_ns(span.row.get(name))
    except coerce.BadValue:  # reported later, with its line
        return None


def _unfold(records: Records, reading: Reading) -> Unfolded:
    def rows(held: list[tuple[int, Any]]) -> Unfolded:
        for line, span in held:
            if isinstance(span, _Span):
                span = NoRequest(span.reason) if span.reason else span.row
            if isinstance(span, dict) and "input_tokens" not in reading.options["columns"]:
                _add_cache(span, reading)
            yield line, span

    earlier: list[tuple[int, Any]] = []
    later: list[tuple[int, Any]] = []
    text = 0
    for line, span in each(_spans)(records, reading):
        later.append((line, span))
        text += len(span.row.get("body") or "") if isinstance(span, _Span) else 0
        if len(later) >= WINDOW_SPANS or text >= WINDOW_TEXT:
            _relate([span for _, span in earlier + later if isinstance(span, _Span)])
            yield from rows(earlier)
            earlier, later, text = later, [], 0
    _relate([span for _, span in earlier + later if isinstance(span, _Span)])
    yield from rows(earlier + later)


def _add_cache(row: dict[str, Any], reading: Reading) -> None:
    """Some emitters copy Anthropic's count, without the cache. That shows where the cache is larger."""
    given = coerce.integer(row.get(_INPUT))
    cache = {name: count for name in (_READ, _WRITTEN) if (count := coerce.integer(row.get(name)))}
    if given is not None and 0 <= given < sum(cache.values()):
        row[_INPUT] = given + sum(cache.values())
        reading.tell(
            "some spans have more cached tokens than input tokens, so the two are added there. "
            f"If every span leaves out the cache, give --column input_tokens={'+'.join([_INPUT, *cache])}."
        )


def _holds_spans(format: Format, rows: Sequence[Mapping[str, Any]]) -> Format | None:
    """A log's own `spans` may be anything."""
    if any("resourcespans" in row or row.keys() >= {"start_time", "attributes"} for row in rows):
        return format
    lists = (spans for row in rows if isinstance(spans := coerce.structure(row.get("spans")), list))
    found = (span for spans in lists for span in spans if isinstance(span, dict))
    return format if any("attributes" in span for span in found) else None


OTEL = Format(
    "otel",
    marks=(
        "resourcespans",
        "spans",
        "start_time attributes span_id",
        "start_time attributes context.span_id",
    ),
    columns={
        "id": "span_id",
        "arrival": "start_time_ns start_time",
        "end": "end_time_ns end_time",
        "ttft_s": "gen_ai.latency.time_to_first_token gen_ai.response.time_to_first_chunk",
        "model": _MODEL,
        "input_tokens": _INPUT,
        "output_tokens": _OUTPUT,
        "cached_tokens": f"{_READ} metadata.usage_object.prompt_tokens_details.cached_tokens",
        "session": _SESSION,
        "user": _USER,
        "body": "body",
        **_PARAMETERS,
    },
    needs=("arrival",),
    refine=_holds_spans,
    unfold=_unfold,
    recorder="service.name",
)
