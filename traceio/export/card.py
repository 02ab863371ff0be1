"""The card of a Hub export. It credits and describes the SwissAI trace only where the rows come from it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from traceio.swissai.locate import CREDIT, DESCRIPTIONS, OWN_ROWS, SYNTHETIC, Provenance

CARD = "README.md"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Exported:
    """One config of an export."""

    name: str
    kind: str
    rows: int
    pattern: str  # of its shards' names
    origins: frozenset[Provenance]
    selected: bool
    scoped: bool

    def content(self) -> str:
        remarks = [DESCRIPTIONS[self.kind] if self.origins == {Provenance.PUBLISHED} else OWN_ROWS]
        if Provenance.SYNTHETIC in self.origins:
            remarks = [f"**This config {SYNTHETIC}**"]
        if self.selected:
            remarks.append("Only a selection of the requests is included, each once.")
        if self.scoped:
            remarks.append("Bucket ids match only among rows of one `id_scope`.")
        return " ".join(remarks)


def front_matter(title: str, licence: str | None, patterns: Mapping[str, str], default: str) -> str:
    """What the Hub and `load_dataset` read. `patterns` gives each config's shards. Texts come as YAML."""
    entries = "".join(
        f"- config_name: {name}\n"
        + ("  default: true\n" if name == default else "")
        + f"  data_files:\n  - split: train\n    path: {name}/{pattern}\n"
        for name, pattern in patterns.items()
    )
    licence = f"license: {licence}\n" if licence else ""
    return f"""---
{licence}pretty_name: {title}
datasys_trace_format_version: {_FORMAT_VERSION}
configs:
{entries}---
"""


def example(config: str) -> str:
    return f"""```python
from datasets import load_dataset

rows = load_dataset("path/to/this/folder", "{config}", split="train")
```"""


def card(configs: Sequence[Exported]) -> str:
    default = "trace" if any(config.name == "trace" for config in configs) else configs[0].name
    table = "\n".join(f"| `{config.name}` | {config.rows:,} | {config.content()} |" for config in configs)
    all_published = all(config.origins == {Provenance.PUBLISHED} for config in configs)
    title = "SwissAI serving trace" if all_published else "LLM serving trace"
    patterns = {config.name: config.pattern for config in configs}
    return f"""{front_matter(title, "other" if all_published else None, patterns, default)}
# {title}, as Parquet

| Config | Rows | Content |
|---|---:|---|
{table}

{example(default)}

Rows are in the order of the source files, which need not be time order. Times are as written there: those
with no zone are UTC, and `\\N` is unknown. A token count of -1 is unknown. A sampling parameter that is
absent or is no number is null, and `max_tokens` is text. Bucket ids name 16 tokens of content, not the
prefix before them.
{credit(configs)}"""


def credit(configs: Sequence[Exported]) -> str:
    names = ", ".join(f"`{config.name}`" for config in configs if Provenance.PUBLISHED in config.origins)
    if not names:
        return ""
    return f"""
Rows of {names} come from the SwissAI serving trace, where some requests occur twice with the same id.
{CREDIT}
No licence text is published, so ask the publishers before you pass these rows on.
"""
