"""The report on a trace."""

import re
from html.parser import HTMLParser

import pytest

import analysis
import traceio
from analysis.pages.page import Figure
from analysis.pages.reuse_section import reuse_section
from tests.analysis.cache.traces import make_trace
from tests.analysis.odd_traces import FULL, KEY, MARKED, TRACES
from tests.analysis.traffic import NS, START, trace_of


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_report_is_self_contained_and_escapes_trace_text(tmp_path):
    page = Page(analysis.report(MARKED, tmp_path / "report.html", groups={"<i>": "=*"}))
    assert not page.tags & {"script", "b", "i"}
    assert "<script>alert(1)</script>" in page.text and KEY not in page.text and "\x1b" not in page.text
    assert len(page.links) > 20 and all(re.match("#|data:image/", link) for link in page.links)


@pytest.mark.parametrize(
    ("shape", "said"),
    [
        ("empty", "No row is selected"),
        ("one row", "has 1 request"),
        ("all failed", "20 failed (100.0%)"),
        ("only times", "no end time"),
        ("no times", "no arrival time"),
    ],
)
def test_report_on_odd_traces(tmp_path, shape, said):
    assert said in Page(analysis.report(TRACES[shape], tmp_path / "report.html")).text


def test_the_section_on_reuse_states_the_ceiling_and_the_duplicates(sample):
    trace = traceio.read(sample)
    sentences, *blocks = reuse_section(trace).blocks
    assert f"{analysis.reuse(trace)['prefix_token_rate'][0]:.1%}" in sentences[0]
    assert "exported twice" in sentences[-1]
    assert sum(isinstance(block, Figure) for block in blocks) == 6


def test_a_trace_with_no_block_ids_has_no_section_on_reuse(samples):
    assert reuse_section(traceio.read(samples / "trace.jsonl")) is None
    assert reuse_section(make_trace([[]])) is None


def test_the_findings_state_the_traces_own_figures(tmp_path):
    rows = [
        {**FULL, "at": START + n * NS, "latency_s": float(n), "output_tokens": 10 * n} for n in range(101)
    ]
    text = Page(analysis.report(trace_of(rows), tmp_path / "report.html")).text
    assert "end within 50 s, 90% within 90 s and 99% within 99 s" in text
    assert "median input is 9 tokens and the median output 500 (p99: 9 and 990)" in text
    assert "909 input and 50,500 output tokens" in text
    assert "100% of the variance in the latency, at 100 ms for each output token" in text
    assert "in flight peaks at 50." in text
