"""The SwissAI serving trace as a Hugging Face data set: `load_dataset("datasys_trace", CONFIG)`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import datasets
import pyarrow as pa
from datasets.iterable_dataset import ArrowExamplesIterable

import _datasys_trace_hook
from traceio.common.errors import TraceError
from traceio.swissai import dataset_files
from traceio.swissai.locate import CONFIGS, CREDIT, DESCRIPTIONS, HOMEPAGE, OWN_ROWS, Provenance
from traceio.swissai.rows import SCHEMAS, read_batches

__all__ = ["DataSysTrace", "DataSysTraceConfig"]

_datasys_trace_hook.register()

_VERSION = datasets.Version("1.0.0")
_STREAMED_ROWS = 1000


@dataclass
class DataSysTraceConfig(datasets.BuilderConfig):
    """One of the published files."""


class DataSysTrace(datasets.GeneratorBasedBuilder):
    """Every row of a file, in file order. Streaming and preparing both go by typed Arrow tables."""

    VERSION = _VERSION
    BUILDER_CONFIG_CLASS = DataSysTraceConfig
    BUILDER_CONFIGS = [  # noqa: RUF012
        DataSysTraceConfig(name=name, version=_VERSION, description=DESCRIPTIONS[config.kind])
        for name, config in CONFIGS.items()
    ]
    DEFAULT_CONFIG_NAME = "trace"
    DEFAULT_WRITER_BATCH_SIZE = 20_000  # opening a data set touches the memory of each batch

    _jobs: int | None = None
    hash: str | None
    info: datasets.DatasetInfo

    def __init__(
        self, *args: Any, data_files: Any = None, data_dir: Any = None, ray: str | None = None, **kwargs: Any
    ):
        self._ray = ray
        kwargs["base_path"] = dataset_files.base_folder(data_dir)
        data_files = dataset_files.patterns(data_files, kwargs["base_path"])
        super().__init__(*args, data_files=data_files, data_dir=data_dir and kwargs["base_path"], **kwargs)
        self._follow_files()

    @property
    def _kind(self) -> str:
        return CONFIGS[self.config.name].kind

    def _info(self) -> datasets.DatasetInfo:
        return datasets.DatasetInfo(
            description=f"{self.config.description} {CREDIT}",
            features=datasets.Features.from_arrow_schema(SCHEMAS[self._kind]),
            homepage=HOMEPAGE,
            license="other",
        )

    def _follow_files(self) -> None:
        """Name the cache after the files as they are now. `datasets` would go by the arguments alone."""
        self._files = dataset_files.Files(self.config, self.token, self.storage_options)
        if (state := self._files.state()) != self.hash:
            self.hash = state
            self._cache_dir = self._output_dir = self._build_cache_dir()
            self.info.splits = self.info.dataset_size = self.info.size_in_bytes = None
            with suppress(FileNotFoundError):
                self.info = datasets.DatasetInfo.from_directory(self._cache_dir)

    def download_and_prepare(self, *args: Any, **kwargs: Any) -> None:
        self._follow_files()
        self._announce()
        # `num_proc` gives the reader's threads, as polars can hang in forked processes.
        self._jobs = kwargs.get("num_proc") or None
        super().download_and_prepare(*args, **kwargs | {"num_proc": None})

    def as_streaming_dataset(self, *args: Any, **kwargs: Any) -> Any:
        if self._ray is not None:
            raise TraceError("A stream is read in this process. Give streaming=True or ray=, not both.")
        self._follow_files()
        self._announce()
        return super().as_streaming_dataset(*args, **kwargs)

    def _announce(self) -> None:
        origins, info = self._files.announce(), self._info()
        if Provenance.SYNTHETIC in origins:
            info.description = f"SYNTHETIC rows, in the layout of the real trace. {info.description}"
        elif Provenance.PUBLISHED not in origins:
            info = datasets.DatasetInfo(description=OWN_ROWS)
        self.info.description, self.info.homepage = info.description, info.homepage
        self.info.license = info.license

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        return [
            datasets.SplitGenerator(name=split, gen_kwargs={"files": files})
            for split, files in self._files.by_split(dl_manager).items()
        ]

    def _generate_examples(self, files: list[str]) -> Iterator[tuple[int, dict[str, Any]]]:
        # Ids repeat, so the key is the position.
        yield from enumerate(itertools.chain.from_iterable(map(self._files.rows, files)))

    def _get_examples_iterable_for_split(self, split_generator: datasets.SplitGenerator) -> Any:
        # Given single rows, `datasets` guesses each one's types, and a null then disagrees with a number.
        return ArrowExamplesIterable(self._stream_tables, split_generator.gen_kwargs)

    def _stream_tables(self, files: list[str]) -> Iterator[tuple[int, pa.Table]]:
        """From the plain reader, which needs only a file's start and is safe in a forked data loader."""
        examples = self._generate_examples(files)
        while batch := list(itertools.islice(examples, _STREAMED_ROWS)):
            yield batch[0][0], pa.Table.from_pylist([row for _, row in batch], SCHEMAS[self._kind])

    def _generate_tables(self, files: list[str]) -> Iterator[tuple[int, pa.Table]]:
        yield from enumerate(read_batches(files, self._kind, self._jobs, self._ray))

    def _prepare_split_single(
        self,
        gen_kwargs: dict[str, Any],
        fpath: str,
        file_format: str,
        max_shard_size: int,
        job_id: int,
        **_: Any,
    ) -> Iterator[Any]:
        """Borrow the loop that writes whole tables, whose results have the same form in each version."""
        try:
            yield from datasets.ArrowBasedBuilder._prepare_split_single(
                self, gen_kwargs, fpath, file_format, max_shard_size, job_id
            )
        except datasets.exceptions.DatasetGenerationError as error:
            if isinstance(error.__cause__, TraceError):
                raise error.__cause__ from None  # the wrapper's message has no file or line
            raise
