"""The request logs of LiteLLM, Helicone and Envoy AI Gateway."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from traceio.formats import calls
from traceio.formats.record import Cells, Derived, Format, NoRequest, Skip
from traceio.values import coerce

if TYPE_CHECKING:
    import polars as pl

_TEXT_IN_BODY = {"body": "body", "messages": "", "prompt": ""}
_HELICONE_PROMPT = ("prompt_tokens", "prompt_cache_read_tokens", "prompt_cache_write_tokens")


def _litellm(row: dict[str, Any]) -> Mapping[str, Any] | NoRequest:
    call = str(row.get("call_type") or "").strip().lower()
    # Besides its own names for calls, the proxy logs routes, and passes unknown ones through.
    if "/" in call or "passthrough" in call.replace("_", ""):
        if reason := calls.by_path(call, row.get("completion_tokens")):
            return reason
    elif call not in calls.LITELLM_GENERATES and not coerce.is_missing(call):
        return NoRequest(calls.EMBEDDING if "embed" in call else calls.OTHER)
    tokens = coerce.integer(row.get("prompt_tokens")) or 0
    if request := calls.as_object(row.get("proxy_server_request")):
        body = calls.whole_request(request)
        if body and len(body.encode()) < tokens:  # the proxy can be set to store the last turn alone
            body = None
    else:
        request = calls.as_object(row.get("model_parameters"))
        body = calls.whole_request(request | {"messages": row.get("messages")})
    metadata = calls.as_object(row.get("metadata"))
    added = {"body": body, "model_parameters": calls.sampling(request), "metadata": metadata}
    if not metadata.get("usage_object") and (usage := calls.as_object(row.get("response")).get("usage")):
        added["response"] = {"usage": usage}
    if calls.uncounted(row.get("prompt_tokens"), row.get("completion_tokens")):
        added |= {"prompt_tokens": None, "completion_tokens": None}
    return added


def _first_chunk(cells: Cells) -> pl.Series:
    """Without streaming, LiteLLM puts the end here."""
    first = cells.text("completionstarttime").fill_null(cells.text("completion_start_time"))
    at_end = first.eq_missing(cells.text("endtime").fill_null(cells.text("end_time")))
    return first.set(at_end | cells.text("stream").str.to_lowercase().eq_missing("false"), None)


LITELLM = Format(
    "litellm",
    marks=("starttime call_type", "start_time call_type spend"),
    columns={
        "id": "request_id id",
        "arrival": "starttime start_time",
        "end": "endtime end_time",
        "ok": "status metadata.status",
        "cached_tokens": (
            "metadata.usage_object.prompt_tokens_details.cached_tokens "
            "metadata.usage_object.cache_read_input_tokens "
            "metadata.additional_usage_values.prompt_tokens_details.cached_tokens "
            "response.usage.prompt_tokens_details.cached_tokens"
        ),
        "session": "session_id trace_id",
        "user": "end_user user metadata.user_api_key_user_id api_key metadata.user_api_key_hash",
        **_TEXT_IN_BODY,
    },
    needs=("arrival",),
    time_unit="s",
    derived={
        "first_token": Derived(
            "completionstarttime endtime completion_start_time end_time stream", _first_chunk
        )
    },
    skips=(Skip(calls.CACHE_HIT, "cache_hit", when={"true", "t", "1"}),),
    unfold=calls.amended(_litellm, texts="proxy_server_request response model_parameters metadata"),
)


def _helicone(row: dict[str, Any]) -> Mapping[str, Any] | NoRequest:
    request = calls.as_object(row.get("request_body"))
    reason = calls.by_path(row.get("request_path") or row.get("target_url"), row.get("completion_tokens"))
    return reason or {"body": calls.whole_request(request), "model_parameters": calls.sampling(request)}


def _helicone_ttft(cells: Cells) -> pl.Series:
    ttft = cells.number("time_to_first_token")
    return ttft.set((ttft == 0).fill_null(False), None)


def _as_replied(name: str) -> Derived:
    """The provider's own count, where the export has the replies."""
    return Derived(f"response_body.usage.{name}", lambda cells: cells.count(f"response_body.usage.{name}"))


def _helicone_meaning(format: Format, rows: Sequence[Mapping[str, Any]]) -> Format:
    """Helicone splits a prompt into three counts. A table that lacks one may have been summed already."""
    rest, read, written = _HELICONE_PROMPT
    names = {name for row in rows for name in row}
    if read not in names:
        return format
    apart = any((coerce.number(row.get(read)) or 0) > (coerce.number(row.get(rest)) or 0) for row in rows)
    if apart or written in names:
        return dataclasses.replace(format, notes=(calls.cache_added(rest),))
    note = (
        f"{rest} is taken as the whole prompt. If it leaves out cached tokens, as in Helicone's own "
        f"export, give --column input_tokens={rest}+{read}."
    )
    return dataclasses.replace(format, columns={**format.columns, "input_tokens": rest}, notes=(note,))


HELICONE = Format(
    "helicone",
    marks=("request_created_at response_status",),
    columns={
        "id": "request_id",
        "arrival": "request_created_at",
        "latency_ms": "delay_ms",
        "end": "response_created_at",
        "model": "request_model response_model",
        "input_tokens": "+".join(_HELICONE_PROMPT),
        "output_tokens": "completion_tokens+reasoning_tokens",
        "cached_tokens": "prompt_cache_read_tokens",
        "session": "request_properties.helicone_session_id properties.helicone_session_id",
        "user": "request_user_id",
        **_TEXT_IN_BODY,
    },
    needs=("arrival",),
    derived={
        # Timeouts and cancelled requests have codes below 0.
        "ok": Derived("response_status", lambda cells: cells.number("response_status").is_between(200, 399)),
        "ttft_ms": Derived("time_to_first_token", _helicone_ttft),
        "input_tokens": _as_replied("prompt_tokens"),
        "output_tokens": _as_replied("completion_tokens"),
    },
    skips=(Skip(calls.CACHE_HIT, "cache_reference_id", unless={"00000000-0000-0000-0000-000000000000"}),),
    refine=_helicone_meaning,
    unfold=calls.amended(_helicone, texts="request_body"),
)


def _envoy(row: dict[str, Any]) -> Mapping[str, Any] | NoRequest:
    if not all(coerce.is_missing(row.get(name)) for name in ("mcp.method.name", "mcp_method")):
        return NoRequest("tool call")
    output = row.get("gen_ai.usage.output_tokens", row.get("genai_tokens_output"))
    return calls.by_path(row.get("x_envoy_origin_path") or row.get("request.path"), output) or {}


ENVOY = Format(
    "envoy",
    marks=(
        "start_time response_code gen_ai.usage.input_tokens",
        "start_time response_code genai_tokens_input",
    ),
    columns={
        "id": "x_request_id",
        "arrival": "start_time",
        "latency_ms": "duration",
        "ok": "response_code",
        "model": "gen_ai.request.model genai_model_name gen_ai.response.model",
        "input_tokens": "gen_ai.usage.input_tokens genai_tokens_input",
        "output_tokens": "gen_ai.usage.output_tokens genai_tokens_output",
        "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
        "session": "session.id",
        "user": "user.id",
    },
    needs=("arrival",),
    unfold=calls.amended(_envoy),
)
