"""A plan's rows on disk, to be read in any order: turns do not leave in the order of the trace."""

import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import msgspec

from replay.planning.plan import Row
from replay.planning.workload import no_room


@contextmanager
def row_file(rows: Iterable[Row]) -> Iterator[Callable[[int], Row]]:
    """Gives a function from a row's place among `rows` to the row."""
    encode, decode, ends = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode, array("q", [0])
    with tempfile.TemporaryFile() as file:
        try:
            for row in rows:
                ends.append(ends[-1] + file.write(encode(row)))
            file.flush()
        except OSError as error:
            raise no_room(error) from None

        def read(place: int) -> Row:
            file.seek(ends[place])
            return Row._make(decode(file.read(ends[place + 1] - ends[place])))

        yield read
