"""Seeded synthetic loads of about half a minute, sized for Qwen3-32B on an H100, in Mooncake's layout."""

import gzip
import json
import math
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np

BLOCK = 16
Row = dict[str, Any]


class Loads:
    """`scale` multiplies every length, and `seconds` is how long requests arrive."""

    def __init__(self, seed: int, scale: float, seconds: float) -> None:
        self._random, self._scale, self._seconds = np.random.default_rng(seed), scale, seconds
        self._fresh = count()
        self._systems = [self._ids(self._length(size, 0, size)) for size in (256, 640, 1200)]

    def chats(self, rate: float) -> Iterator[Row]:
        """Poisson arrivals, each behind one of three system prompts."""
        for at_s in self._random.uniform(0, self._seconds, round(rate * self._seconds)):
            yield self._chat(at_s)

    def bursts(self) -> Iterator[Row]:
        """Groups that come within half a second."""
        for at_s in np.arange(0, self._seconds, 5.0) + self._random.uniform(0, 3):
            for delay_s in self._random.uniform(0, 0.5, self._random.integers(8, 26)):
                yield self._chat(at_s + delay_s)

    def documents(self) -> Iterator[Row]:
        """Prompts of up to 28,000 tokens, of which a third are asked about again."""
        ids: list[int] = []
        for at_s in np.sort(self._random.uniform(0, self._seconds, round(self._seconds / 1.9))):
            again = ids and self._random.random() < 1 / 3
            new = self._length(200, 0.7, 2000) if again else self._length(10_000, 0.55, 28_000)
            row = self._row(ids if again else [], new, self._length(70, 0.5, 200))
            ids = ids if again else row["hash_ids"][: new // BLOCK]
            yield row | {"timestamp": round(1000 * at_s)}

    def agents(self) -> Iterator[Row]:
        """Sessions of four turns. Each turn waits for the reply before it, and adds to the prompt."""
        for number, at_s in enumerate(self._random.uniform(0, self._seconds / 2, round(self._seconds))):
            row = self._chat(at_s, 60)
            for _ in range(4):
                yield row | {"session_id": f"agent-{number}"}
                new = row["output_length"] + self._length(250, 0.7, 1500)
                row = self._row(row["hash_ids"][:-1], new, self._length(60, 0.5, 150))
                row["delay"] = round(self._random.uniform(200, 1200))

    def _chat(self, at_s: float, output: int = 90) -> Row:
        system = self._systems[self._random.integers(len(self._systems))]
        row = self._row(system, self._length(500, 0.8, 4000), self._length(output, 0.5, 2.5 * output))
        return row | {"timestamp": round(1000 * at_s)}

    def _row(self, prefix: list[int], new: int, output: int) -> Row:
        lengths = {"input_length": len(prefix) * BLOCK + new, "output_length": output}
        return lengths | {"block_size": BLOCK, "hash_ids": prefix + self._ids(new)}

    def _ids(self, tokens: int) -> list[int]:
        return list(islice(self._fresh, math.ceil(tokens / BLOCK)))

    def _length(self, median: float, spread: float, most: float) -> int:
        return max(int(self._scale * min(self._random.lognormal(math.log(median), spread), most)), 2)


def write(rows: list[Row], path: Path) -> list[Row]:
    """Gives the rows in the file's order: by time, unless they are turns."""
    ordered = rows if "session_id" in rows[0] else sorted(rows, key=lambda row: row["timestamp"])
    path.write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in ordered).encode(), mtime=0))
    return ordered
