"""Join the journal's answers to the source's rows, as Parquet files that `load_dataset` opens."""

import shutil
from array import array
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import msgspec
import pyarrow as pa

from replay.generate.answers import Answer
from replay.generate.pinned import Pinned
from replay.store.journal import read_at, read_records
from traceio.common.shards import name_by_content, write_shards

SHARD_BYTES = 500_000_000
_DTYPES = {"prompt_tokens": "int64", "completion_tokens": "int64", "complete": "bool", "valid": "bool"}
_OUTPUTS = {name: datasets.Value(_DTYPES.get(name, "string")) for name in Answer.__struct_fields__[1:]}


def write_dataset(pinned: Pinned, journal: Path, out: Path, column: str) -> dict[str, Any]:
    """Replace `out/data`, and give the counts of rows and tokens."""
    rows = pinned.count
    schema = datasets.Features({**pinned.source.features, column: _OUTPUTS}).arrow_schema
    totals: Counter[str] = Counter()
    first_error = None
    answers = _in_source_order(journal, rows)
    draft = journal.with_name("data")
    shutil.rmtree(draft, ignore_errors=True)

    def joined() -> Iterator[pa.Table]:
        nonlocal first_error
        for table in pinned.tables():
            batch = list(islice(answers, table.num_rows))
            for answer in batch:
                _tally(answer, totals)
                if first_error is None and answer.status == "failed":
                    first_error = f"row {answer.row}: {answer.error}"
            outputs = pa.array(map(msgspec.structs.asdict, batch), schema.field(column).type)
            yield pa.Table.from_arrays([*table.columns, outputs], schema=schema)

    pattern = name_by_content(write_shards(joined(), draft, SHARD_BYTES))
    shutil.rmtree(out / "data", ignore_errors=True)
    draft.rename(out / "data")
    return {
        "data_files": f"data/{pattern}",
        "rows": {"total": rows}
        | {key: totals[key] for key in ("ok", "failed", "skipped", "incomplete", "invalid")},
        "tokens": {key: totals[key] for key in ("prompt", "completion", "unreported_rows")},
        "first_error": first_error,
    }


def _tally(answer: Answer, totals: Counter[str]) -> None:
    totals[answer.status] += 1
    totals["incomplete"] += answer.complete is False
    totals["invalid"] += answer.valid is False
    totals["prompt"] += answer.prompt_tokens or 0
    totals["completion"] += answer.completion_tokens or 0
    unreported = answer.prompt_tokens is None or answer.completion_tokens is None
    totals["unreported_rows"] += answer.status == "ok" and unreported


def _in_source_order(journal: Path, rows: int) -> Iterator[Answer]:
    """Answers arrive in any order, and a row's last one counts. Only their places are held in memory."""
    places = array("q", [0]) * rows
    for place, record in read_records(journal, Answer):
        places[record.row] = place
    return read_at(journal, places, Answer)
