"""Seeded synthetic files with the layout, the rough distributions and the quirks of the SwissAI trace."""

from __future__ import annotations

import math
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import polars as pl

from traceio.common.atomic import replacing
from traceio.common.display import progress
from traceio.common.errors import TraceError
from traceio.swissai.locate import SYNTHETIC_SUFFIX
from traceio.synth.buckets import draw_prompts
from traceio.synth.traffic import DAY_S, MODELS, ODD_MODELS, BurstyTraffic, draw_lengths, pick

BUCKETS = "qwen3-32b-buckets"
SAMPLE_ROWS = {"trace": 1800, BUCKETS: 900}

_START = {"trace": datetime(2024, 7, 17, tzinfo=UTC), BUCKETS: datetime(2025, 5, 23, tzinfo=UTC)}
_SPAN_S = {"trace": 464 * DAY_S, BUCKETS: 106 * DAY_S}
_LONGEST_SPAN_S = 100 * 365 * DAY_S
_DUPLICATES = {"trace": 0.026, BUCKETS: 0.108}
_CHUNK_ROWS = 40_000
_NEW_EXPORTER_MS = int(datetime(2025, 8, 1, tzinfo=UTC).timestamp()) * 1000
_YEAR_2025_MS = int(datetime(2025, 1, 1, tzinfo=UTC).timestamp()) * 1000
_TEMPLATE_TOKENS = 3

# Each parameter's usual values as JSON text with their weights, then its odd ones. None is an absent key.
_PARAMETERS: dict[str, tuple[dict[str | None, float], list[str | None]]] = {
    "temperature": ({"1": 45, "0": 20, "0.7": 20, "0.6": 10, '"null"': 5}, ['"0.7"', '"null"', None]),
    "max_tokens": ({'"null"': 76, "4096": 8, "1024": 6, "512": 4, "256": 3, "null": 3}, ['"inf"', '"300"']),
    "top_p": ({"1": 70, "0.95": 17, "0.9": 8, '"null"': 5}, ['"null"', None]),
    "frequency_penalty": ({"0": 96, "0.5": 1, None: 3}, ['"null"', '"0.1"', "[0.5]", "null"]),
    "presence_penalty": ({"0": 94, "1.5": 3, None: 3}, ['"null"', "true", "false", "null"]),
    "seed": ({None: 88, "42": 8, "0": 2, "1234": 2}, ["-1", str(2**63 - 1), str(2**63 + 5)]),
    "n": ({None: 1}, ["2"]),
}
_PARAMETER_SETS = 400


def synth(
    path: Path, config: str = "trace", rows: int | None = None, *, seed: int = 0, span_s: float | None = None
) -> Path:
    """Write `rows` lines, those exported twice included."""
    rows = SAMPLE_ROWS[config] if rows is None else rows
    span_s = _SPAN_S[config] if span_s is None else span_s
    if not 0.001 <= span_s <= _LONGEST_SPAN_S:
        raise TraceError(f"the span must lie between a millisecond and 100 years, not {span_s:g} s")

    writer = _Writer(config, rows, seed, span_s)
    # Like the real files, this one joins exports of separate periods in no order.
    edges = np.linspace(0, rows, math.ceil(rows / _CHUNK_ROWS) + 1).astype(np.int64)
    with (
        replacing(path) as temporary,
        temporary.open("wb") as file,
        progress(f"Writing {path.name}", rows) as advance,
    ):
        for chunk in writer.rng.permutation(len(edges) - 1):
            lines = writer.lines(edges[chunk], edges[chunk + 1])
            lines.write_csv(file, include_header=False, quote_style="never")
            advance(len(lines))
    return path


class _Writer:
    def __init__(self, config: str, rows: int, seed: int, span_s: float):
        self.config, self.rows = config, rows
        self.rng = np.random.default_rng([seed, config == BUCKETS])
        self.salt = int(self.rng.integers(2**62))
        start_s = int(_START[config].timestamp())
        self.start_ms = start_s * 1000
        # A short trace ends before the exporter's real change, and should still hold both spellings.
        self.new_exporter_ms = min(_NEW_EXPORTER_MS, self.start_ms + int(span_s * 850))
        self.model_texts = pl.Series([name.replace("\\", "\\\\") for name in MODELS.name])
        self.traffic = BurstyTraffic(self.rng, rows, start_s, span_s)
        self.parameter_texts, self.output_limits = _parameter_sets(self.rng)

    def lines(self, first: int, end: int) -> pl.DataFrame:
        copies = pick(self.rng, end - first, _DUPLICATES[self.config])
        count = end - first - len(copies)
        requests = self._requests(count, first / self.rows, end / self.rows)
        again = requests[self.rng.choice(count, len(copies), replace=False)].with_columns(~pl.col("zoned"))
        return pl.concat([requests.sort("id"), again.sort("id")]).select(self._line())

    def _requests(self, count: int, low: float, high: float) -> pl.DataFrame:
        rng = self.rng
        offsets_ms, model = self.traffic.draw(rng, count, low, high)
        created_ms = self.start_ms + offsets_ms
        failed = np.zeros(count, bool)
        columns = {}
        if self.config == BUCKETS:
            model[:] = MODELS.name.tolist().index("Qwen/Qwen3-32B")
            token_count, bucket_ids = draw_prompts(rng, count, self.salt)
            columns = {"token_count": pl.Series(token_count), "bucket_ids": pl.Series(bucket_ids)}
            inputs = token_count + _TEMPLATE_TOKENS
        else:
            failed = rng.random(count) < 0.15
            for back in range(1, len(ODD_MODELS) + 1):
                odd = pick(rng, count, 1e-5)
                model[odd], failed[odd] = len(MODELS) - back, True
            inputs = draw_lengths(rng, MODELS.median_input[model], MODELS.spread[model], 200_000)

        parameters = rng.integers(_PARAMETER_SETS, size=count)
        odd_sets = np.arange(_PARAMETER_SETS, len(self.parameter_texts))
        if count >= 50:
            parameters[rng.choice(count, len(odd_sets), replace=False)] = odd_sets
        outputs = draw_lengths(rng, MODELS.median_output[model], MODELS.spread[model], 32_768)
        outputs = np.minimum(outputs, self.output_limits[parameters])

        latency_s = 0.06 + inputs * 1e-4 + outputs * MODELS.seconds_per_token[model]
        latency_s = np.where(failed, 0.05, latency_s) * rng.lognormal(0, np.where(failed, 1.5, 0.4))
        latency_s[pick(rng, count, 0.0013 if self.config == "trace" else 0)] = 0
        no_end = np.zeros(count, bool)
        no_end[pick(rng, count, 0.0009 if self.config == "trace" else 0)] = True
        unknown = failed.copy()
        unknown[pick(rng, count, 0.001)] = True
        no_count = np.where(failed & (created_ms < _YEAR_2025_MS), 0, -1)
        zoned = created_ms >= self.new_exporter_ms
        return pl.DataFrame(
            {
                "id": _ids(rng, zoned),
                "failed": failed,
                "created": created_ms,
                "finished": created_ms + (latency_s * 1000).astype(np.int64),
                "no_end": no_end & ~failed,
                "zoned": zoned,
                "model": self.model_texts.gather(model),
                "parameters": self.parameter_texts.gather(parameters),
                "input": np.where(unknown, no_count, inputs),
                "output": np.where(unknown, no_count, outputs),
                **columns,
            }
        )

    def _line(self) -> pl.Expr:
        zoned = pl.col("zoned")
        fields: list[str | pl.Expr] = [
            *('{"reported_token_input": ', pl.col("input"), ', "reported_token_output": ', pl.col("output")),
            *(', "id": "', pl.col("id"), f':{SYNTHETIC_SUFFIX}", "status": "'),
            pl.when("failed").then(pl.lit("ERROR")).otherwise(pl.lit("DEFAULT")),
            *('", "created_at": "', _time("created", zoned | (self.config == "trace"))),
            '", "finished_at": "',
            pl.when("no_end").then(pl.lit("\\\\N")).otherwise(_time("finished", zoned)),
            *('", "model": "', pl.col("model"), '", "model_parameters": ', pl.col("parameters")),
        ]
        if self.config == BUCKETS:
            ids = pl.col("bucket_ids").cast(pl.List(pl.String)).list.join(", ")
            fields += [', "token_count": ', pl.col("token_count"), ', "bucket_ids": [', ids, "]"]
        return pl.concat_str(pl.lit(part) if isinstance(part, str) else part for part in [*fields, "}"])


def _time(column: str, zoned: pl.Expr) -> pl.Expr:
    plain = pl.col(column).cast(pl.Datetime("ms")).dt.to_string("%Y-%m-%d %H:%M:%S%.3f")
    return pl.when(zoned).then(plain.str.replace(" ", "T", literal=True) + "Z").otherwise(plain)


def _ids(rng: np.random.Generator, short: np.ndarray) -> pl.Series:
    """Two UUIDs in older rows, 16 and 32 hex digits in newer ones."""
    digits = np.frombuffer(rng.bytes(len(short) * 37).hex().encode(), np.uint8).reshape(-1, 74)
    uuids, plain = digits[:, :73].copy(), digits[:, :49].copy()
    uuids[:, [8, 13, 18, 23, 45, 50, 55, 60]] = ord("-")
    uuids[:, 36] = plain[:, 16] = ord(":")
    return pl.Series(np.where(short, plain.view("S49").ravel(), uuids.view("S73").ravel())).cast(pl.String)


def _parameter_sets(rng: np.random.Generator) -> tuple[pl.Series, np.ndarray]:
    """Whole `model_parameters` objects, the usual ones first, and the output limit of each."""

    def usual() -> dict[str, str | None]:
        return {
            key: list(values)[rng.choice(len(values), p=np.divide([*values.values()], sum(values.values())))]
            for key, (values, _) in _PARAMETERS.items()
        }

    sets = [usual() for _ in range(_PARAMETER_SETS)]
    sets += [usual() | {key: value} for key, (_, odd) in _PARAMETERS.items() for value in odd]
    texts = ["{" + ", ".join(f'"{k}": {v}' for k, v in one.items() if v is not None) + "}" for one in sets]
    limits = [str(one["max_tokens"]).strip('"') for one in sets]
    return pl.Series(texts), np.array([int(limit) if limit.isdigit() else 2**31 for limit in limits])
