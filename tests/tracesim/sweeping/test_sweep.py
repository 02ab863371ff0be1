import json
import math
import random
import shutil

import pytest

import replay
import tracesim
from _datasys_trace_cli import _Verbs
from replay.store.summary import Queueing
from tests.replay.replaying import NO_TOKENIZER, blocks, mooncake, trace_of
from traceio import TraceError
from traceio.cli.commandline import run_command
from tracesim.profile import Covered, FitError, Fitted, Profile, ServerLimits, StepTime
from tracesim.sweeping import curves, page, runs
from tracesim.sweeping.sweep import _alone_in

# One request at a time, and 10 ms for every step: ten output tokens take 100 ms.
ONE_SEAT = Profile(
    model="made-up",
    limits=ServerLimits(16, 1000, 2048, max_num_seqs=1, max_num_batched_tokens=2048, async_scheduling=False),
    step_time=StepTime({1: 10.0, 2048: 10.0}, **dict.fromkeys(StepTime.__struct_fields__[1:], 0.0)),
    covered=Covered(8, 2048, 16_000, 2048),
    fit=Fitted(1, 1, FitError(0, 0, 0)),
)
STEADY = trace_of(*({"at": n, "output_tokens": 10} for n in range(101)))
SHARED = trace_of(*(blocks(160, range(10), at=n / 100) for n in range(4)))
write_page = page.write_report


@pytest.fixture(autouse=True)
def no_pages(monkeypatch):
    for module in ("replay.writing", "tracesim.simulation.beside", "tracesim.sweeping.runs"):
        monkeypatch.setattr(f"{module}.write_report", lambda run: None)
    monkeypatch.setattr(page, "write_report", lambda *arguments: None)


@pytest.fixture
def sweep(tmp_path):
    def sweep(trace, server=None, **options):
        where = {"url": server.url, "tokenizer": NO_TOKENIZER} if server else {"profile": ONE_SEAT}
        return tracesim.sweep(trace, **{"out": tmp_path / "sweep"} | where | options)

    return sweep


def column(curve, name):
    return [point[name] for point in curve["points"]]


def test_a_queue_with_a_known_capacity_has_its_knee_and_its_limit_there(sweep, monkeypatch):
    monkeypatch.setattr(page, "write_report", write_page)
    result = sweep(STEADY, speeds="20,2,9,11,5,9.0", slo="ttft_p99=50ms")
    [curve] = result.summary["curves"]
    assert column(curve, "offered_requests_per_s") == pytest.approx([2.02, 5.05, 9.09, 11.11, 20.2])
    assert (curve["simulated"], curve["knee"], curve["highest_met"], curve["first_missed"]) == (
        True,
        9,
        9,
        11,
    )
    # Request n waits n times the service time less the gap, and p99 falls on number 99.
    waits = [10 + 99 * max(0, 100 - 1000 / speed) for speed in (2, 5, 9, 11, 20)]
    assert result.points.filter(metric="ttft_ms.p99")["mean"].to_list() == pytest.approx(waits)
    assert json.loads((result.path / "sweep.json").read_text()) == result.summary
    assert replay.load(result.path / curve["points"][0]["runs"][0]).summary["settings"]["speed"] == 2
    text = (result.path / "report.html").read_text()
    assert text.count("<figure>") == 4 and "(simulated)" in text and "is speed 9 (9.09 requests/s)" in text


def test_no_knee_or_limit_is_named_outside_the_loads(sweep, tmp_path):
    [low] = sweep(STEADY, speeds=[1, 2, 3], slo="ttft_p99=50ms").summary["curves"]
    assert (low["knee"], low["highest_met"], low["first_missed"]) == (None, 3, None)
    [high] = sweep(STEADY, speeds=[20, 30, 40], slo="ttft_p99=50ms", resume=True).summary["curves"]
    assert (high["knee"], high["highest_met"], column(high, "meets")) == (None, None, [False] * 3)


def test_rows_past_the_context_are_misses(sweep):
    trace = trace_of({}, {"at": 1, "input_tokens": 5000}, {"at": 2})
    summary = sweep(trace, speeds=1, slo="ttft=1s,share=90%").summary
    [curve] = summary["curves"]
    assert "counted as misses at every load: 1 request" in " ".join(summary["notes"])
    assert (column(curve, "meets"), column(curve, "skipped")) == ([False], [1])


@pytest.mark.parametrize(("going", "said"), [(4, False), (128, True)])
def test_a_concurrency_that_the_trace_cannot_keep_up_is_told(sweep, going, said):
    notes = sweep(STEADY, concurrencies=going, slo="tpot_p99=1s").summary["notes"]
    assert ("has only 101 to send" in " ".join(notes)) == said


@pytest.mark.parametrize("overloaded", [False, True])
def test_a_real_overload_is_told_though_the_targets_hold(sweep, loopback, monkeypatch, overloaded):
    monkeypatch.setattr("replay.results.measure.queueing", lambda *_: Queueing(overloaded, 1.0, None))
    notes = sweep(SHARED, loopback(), speeds=1, slo="ttft_p99=60s").summary["notes"]
    assert ("The real fleet is overloaded at speed 1" in " ".join(notes)) == overloaded


@pytest.mark.parametrize(
    ("met", "limit"), [("yynn", (2, 3)), ("nyyn", (3, 4)), ("ynyy", (1, 2)), ("nn", (None, None))]
)
def test_the_limit_ends_the_first_stretch_that_meets(met, limit):
    rest = dict.fromkeys(curves.Point.__struct_fields__)
    points = [curves.Point(**rest | {"load": n, "meets": m == "y"}) for n, m in enumerate(met, 1)]
    assert curves.limit_of(points) == limit


@pytest.mark.parametrize("repeats", [2, 3, 5, 11, 12, 40])
def test_intervals_hold_the_true_mean_in_95_of_100_trials(repeats):
    draw = random.Random(repeats)
    found = (curves.estimate([draw.gauss(100, 1) for _ in range(repeats)]) for _ in range(2000))
    assert sum(one.low <= 100 <= one.high for one in found) / 2000 == pytest.approx(0.95, abs=0.015)


def test_real_runs_start_cold_go_in_rounds_and_are_drawn_with_their_simulations(sweep, loopback, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        page, "write_report", lambda _, results, __, slo: drawn.extend(page.figures(results, slo, ""))
    )
    server = loopback(cached="prefix", script={12: {"status": 500}})
    result = sweep(SHARED, server, profile=ONE_SEAT, concurrencies=[1, 2], repeats=2, slo="latency_max=60s")
    real, simulated = result.summary["curves"]
    assert (real["simulated"], simulated["simulated"]) == (False, True)
    salts = [body["cache_salt"] for body in server.bodies()[::4]]
    order = [f"real/concurrency-{load}-run-{repeat}" for repeat in (1, 2) for load in (1, 2)]
    made = [replay.load(result.path / name).summary for name in order]
    assert [one["settings"]["cache_salt"] for one in made] == salts and len({*salts}) == 4
    assert column(simulated, "runs") == [[f"{name}/simulated"] for name in order[:2]]
    assert (column(real, "runs_met"), column(real, "failed"), real["highest_met"]) == ([2, 1], [0, 1], 1)
    assert column(real, "offered_requests_per_s") == [None, None]
    one, other = (summary["latency_ms"]["p50"] for summary in made[::2])
    found = real["points"][0]["metrics"]["latency_ms.p50"]
    assert found["high"] == pytest.approx((one + other) / 2 + 12.706 * abs(one - other) / 2)
    assert not any("not cold" in text for text in result.summary["notes"])
    labels = drawn[2].axes.get_legend_handles_labels()[1]
    lines = {f"{kind} {point}" for kind in ("real", "simulated") for point in ("p50", "p99", "max")}
    assert sorted(labels) == sorted({*lines, "max limit", "misses the targets"})


def test_a_warm_cache_and_a_changed_server_are_told(sweep, loopback):
    sweep(SHARED, loopback(), speeds=1)
    notes = sweep(SHARED, loopback(cached=144, model="other"), speeds=[1, 2], resume=True).summary["notes"]
    assert any(text.startswith("real/speed-2-run-1: every long prompt") for text in notes)
    assert "The server changed during the sweep: its model was loopback and other." in notes


def test_a_sweep_outlives_its_server_and_makes_the_cut_run_anew(sweep, loopback, tmp_path):
    options = {"concurrencies": [1, 2, 3], "profile": ONE_SEAT}
    with pytest.raises(TraceError, match="resume=True"):
        sweep(SHARED, loopback(script={5: {"fault": "die"}}), **options)
    partial = json.loads((tmp_path / "sweep/sweep.json").read_text())
    assert not partial["finished"] and column(partial["curves"][0], "load") == [1]
    with pytest.raises(TraceError, match="add --resume"):
        sweep(SHARED, server := loopback(), **options)
    result = sweep(SHARED, server, resume=True, **options)
    assert len(server.bodies()) == 8 and result.summary["finished"]
    assert [column(curve, "ok") for curve in result.summary["curves"]] == [[4, 4, 4]] * 2
    assert (result.path / "unfinished/concurrency-2-run-1.1/journal.jsonl").exists()


def test_an_interrupted_sweep_resumes_to_the_same_result(sweep, monkeypatch, tmp_path):
    whole, run = sweep(STEADY, speeds=[5, 11], out=tmp_path / "whole"), runs.Simulator.run

    def interrupted(self, path):
        made = run(self, path)
        if self.settings.speed == 11:
            (path / "summary.json").unlink()
            raise KeyboardInterrupt
        return made

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(runs.Simulator, "run", interrupted)
        sweep(STEADY, speeds=[5, 11])
    kept = tmp_path / "sweep/simulated/speed-5/summary.json"
    before = kept.stat().st_mtime_ns
    assert sweep(STEADY, speeds=[5, 11], resume=True).summary == whole.summary
    assert kept.stat().st_mtime_ns == before


def test_a_folder_takes_no_other_sweep(sweep, loopback, tmp_path):
    with pytest.raises(TraceError, match="context"):  # a sweep that made no run leaves its folder free
        sweep(STEADY, speeds=1, max_model_len=16)
    path = sweep(STEADY, speeds=1).path
    others = {
        "max_output was not set, now 2": {"max_output": 2},
        "replicas was 1, now 2": {"replicas": 2},
        "profile's checksum": {"profile": "h100-qwen3-8b"},
        "swept was 'speed'": {"speeds": None, "concurrencies": 1},
        "kind was 'simulated'": {"server": loopback()},
    }
    for message, options in others.items():
        with pytest.raises(TraceError, match=message):
            sweep(STEADY, **{"speeds": 1, "resume": True} | options)
    with _alone_in(path), pytest.raises(TraceError, match="another process"):
        sweep(STEADY, speeds=1, resume=True)
    with pytest.raises(TraceError, match="never overwritten"):
        sweep(STEADY, speeds=1, out=shutil.copytree(path / "simulated/speed-1", tmp_path / "run"))
    for text, message in (('{"format_version": 2}', "format 2 is newer"), ("{", "damaged")):
        (path / "sweep.json").write_text(text)
        with pytest.raises(TraceError, match=message):
            sweep(STEADY, speeds=1, resume=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"speeds": None}, "Give one of --speeds"),
        ({"concurrencies": [1]}, "Give one of --speeds"),
        *(({"speeds": [1, bad]}, "numbers above 0") for bad in (0, -1, math.nan, math.inf, "x", True, None)),
        ({"speeds": range(1, 200)}, "from 1 to 100 values"),
        ({"speeds": None, "concurrencies": "1,2.5"}, "whole numbers"),
        ({"speed": 2}, "--speeds or --speed"),
        ({"concurrency": 2}, "not both"),
        ({"repeats": 0}, "--repeats must be"),
        ({"profile": None}, "Give --url"),
        ({"warmup": 2}, "--warmup needs a server"),
        ({"shared_cache": True}, "no option shared_cache"),
        ({"slo": "ttft=2"}, "needs a time"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(sweep, tmp_path, options, message):
    with pytest.raises(TraceError, match=message):
        sweep(STEADY, **{"speeds": [1, 2]} | options)
    assert not (tmp_path / "sweep").exists()


def test_the_command_prints_json_or_words_and_keeps_a_header_out_of_the_folder(loopback, tmp_path, capsys):
    def command(*arguments):
        trace, out = mooncake(tmp_path / "trace.jsonl", 3), tmp_path / "out"
        common = ["sweep", trace, "--url", server.url, "--tokenizer", NO_TOKENIZER, "-o", out, "--resume"]
        with pytest.raises(SystemExit) as stop:
            run_command(_Verbs("datasys-trace"), [*map(str, common), *arguments])
        return stop.value.code, *capsys.readouterr()

    server = loopback(script={3: {"status": 500}})
    status, printed, _ = command("--speeds", "1", "--header", "X-Team=s3cret", "--json")
    assert (status, json.loads(printed)["format_version"]) == (0, 1)
    assert not any(b"s3cret" in file.read_bytes() for file in (tmp_path / "out").rglob("*.*"))
    status, printed, _ = command("--speeds", "1,2", "--slo", "ttft_max=60s")
    assert status == 1 and "speed 2 (300 requests/s) misses, with ttft_max not served" in " ".join(
        printed.split()
    )
    status, _, told = command("--speeds", "1", "--kv-blocks", "9")
    assert status == 2 and "--kv-blocks describes a simulated fleet" in told


def test_compare_gives_the_offered_load_and_judges_finished_runs(sweep, loopback, tmp_path):
    limits = {"ttft_ms": 200, "tpot_ms": 11}
    path = sweep(STEADY, speeds=[5, 11]).path / "simulated"
    closed = tracesim.simulate(STEADY, profile=ONE_SEAT, concurrency=1, out=tmp_path / "closed")
    own = tracesim.simulate(STEADY, profile=ONE_SEAT, speed=11, goodput=limits, out=tmp_path / "own")
    found = replay.compare_runs(path / "speed-5", path / "speed-11", closed, goodput=limits).to_json()[
        "metrics"
    ]
    assert found["offered.requests_per_s"]["values"] == [pytest.approx(5.05), pytest.approx(11.11), None]
    assert found["offered.output_tokens_per_s"]["values"][0] == pytest.approx(50.5)
    assert found["goodput.share"]["values"] == [1, 21 / 101, 1]
    assert found["goodput.requests_per_s"]["values"][1] == own.summary["goodput"]["requests_per_s"]
    assert replay.load(path / "speed-5").summary["goodput"] is None
    with pytest.raises(TraceError, match="--goodput must be"):
        replay.compare_runs(own, closed, goodput={"ttft": 1})
