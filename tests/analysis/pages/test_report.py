"""The report on a trace."""

import re
from html.parser import HTMLParser

import datasets
import polars as pl
import pytest

import analysis
import traceio
from analysis.pages.findings import clock_step_s
from analysis.pages.page import Figure, Section, Titled, write_page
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


def test_what_a_whole_section_leaves_out_is_said_once(tmp_path):
    rows = [{**FULL, "at": START + n * 600 * NS, "ok": n >= 3} for n in range(31)]
    rows[-1] |= {"input_tokens": None}
    path = analysis.report(trace_of(rows), tmp_path / "report.html")
    (latency,) = (part for part in path.read_text().split("<section") if "<h2>Latency</h2>" in part)
    assert latency.count("failed (3)") == 1
    assert "Of 31 requests, this section leaves out: failed (3)." in latency
    assert "Also left out: no input count (1)." in latency
    text = Page(path).text
    assert "arrive at 6.2 an hour on average" in text and "meanp50p90p95p99max" in text
    assert "<code>--since</code>" in path.read_text()


def batches(step_s, jitter_s=0):
    """Mooncake-like rows that arrive four at a time."""
    times = [n // 4 * step_s + jitter_s * (n // 4) ** 2 for n in range(80)]
    lists = [[1, n % 5, 100 + n] for n in range(80)]
    return make_trace(lists, seconds=times, input_tokens=[9] * 80, output_tokens=[2] * 80)


def test_a_page_has_no_empty_part_and_one_ceiling(tmp_path):
    path = analysis.report(
        batches(3), tmp_path / "a.html", kv_model="Qwen3-8B", figures=tmp_path, figure_format="svg"
    )
    text = Page(path).text
    assert "Rows used" not in text and "Not available" not in text and "Latency</h2>" not in path.read_text()
    assert "Latency; Requests in flight: no end time." in text
    assert (
        "at most 85.6% of the prompt tokens" in text
        and "Ceiling, 85.6%" in (tmp_path / "reuse-curve.svg").read_text()
    )
    assert "GiB at 147,456 bytes" in text and "0.855" not in text
    assert text.count("clock moves in steps of about 3 s") == 2


def test_requests_that_were_sent_together_are_not_blamed_on_the_clock():
    assert [clock_step_s(batches(*args)) for args in ((3,), (1,), (3, 0.1))] == [3, 1, 0]
    assert clock_step_s(trace_of([{"at": n * NS} for n in range(50)])) == 0


def test_a_data_set_is_titled_by_its_config():
    rows = datasets.Dataset.from_list([{"arrival_s": 0, "input_tokens": 1, "output_tokens": 1}])
    assert traceio.read(rows).name == "Dataset"
    rows.info.config_name = "qwen3-32b-buckets"
    assert traceio.read(rows).name == "qwen3-32b-buckets"


def test_traces_side_by_side(run, tiny, tmp_path):
    traceio.reshape(tiny, tmp_path / "long.parquet", outputs=3, speed=2)
    out = tmp_path / "both.html"
    assert run("report", tiny, "--against", tmp_path / "long.parquet", "--against", tiny, "-o", out)[0] == 0
    text = Page(out).text
    assert "tiny.jsonl (1)long.parquetchange tiny.jsonl (3)change" in text
    assert "Output tokens, mean13+200%1+0.0%" in text and "Duration3 s1.5 s-50.0%" in text
    assert "long.parquet: Derived, not recorded: from tiny.jsonl; outputs x3; speed x2." in text
    with pytest.raises(traceio.TraceError, match="tiny"):
        analysis.report(TRACES["one row"], tiny, against=traceio.read(tiny))


def test_a_share_of_only_the_requests_with_block_ids_says_so(tmp_path):
    with_ids = trace_of(
        [{"at": n * NS, "input_tokens": 16, "block_ids": [1]} for n in range(2)], block_size=16
    )
    both = with_ids.mix(trace_of([{"at": n * NS, "input_tokens": 900} for n in range(3)]))
    said = "the 2 requests with block ids, and leaves out the tokens of the other 3"
    assert (
        said in reuse_section(both).blocks[0][0] and "block ids" not in reuse_section(with_ids).blocks[0][0]
    )
    assert said in Page(analysis.report({"a": with_ids, "b": both}, tmp_path / "a.html")).text


def test_odd_traces_and_odd_names_side_by_side(tmp_path):
    page = Page(analysis.report({"change": MARKED, "<i>": batches(1), **TRACES}, tmp_path / "a.html"))
    assert not page.tags & {"script", "b", "i"} and all(name in page.text for name in TRACES)


@pytest.mark.parametrize(("runs", "cards"), [(2, False), (3, True)])
def test_two_runs_stay_one_table_on_a_phone(tmp_path, runs, cards):
    columns = {f"run-{n} (simulated)": ["52.39%"] for n in range(runs)}
    frame = pl.DataFrame({"": ["Cache hit rate"], **columns, "change": ["-14.65 points"]})
    page = write_page(tmp_path / "page.html", "", [Section("", [Titled(frame, "", figures=True)])])
    assert ('class="scroll wide"' in page.read_text()) == cards
