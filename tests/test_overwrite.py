"""No writer replaces a file that it reads, by whichever name the two are given."""

import json
from pathlib import Path

import pytest

import analysis
import replay
import traceio
from _datasys_trace_cli import _Verbs
from replay.generate import generate
from tests.replay.replaying import NO_TOKENIZER, mooncake
from traceio.cli.commandline import run_command

WRITERS = {
    "latency": "csv",
    "tokens": "parquet",
    "arrivals": "png",
    "reuse": "csv",
    "report": "html",
    "convert": "csv",
    "export mooncake": "jsonl",
}


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()

    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def refused(*arguments):
        before = contents()
        with pytest.raises(SystemExit) as end:
            run_command(_Verbs(), list(arguments))
        assert (end.value.code, contents()) == (2, before)
        assert "is a source of this command" in capsys.readouterr().err

    return refused


@pytest.mark.parametrize("source", ["logs", "logs/*", "linked"])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_command_never_writes_over_a_file_that_its_source_stands_for(refused, writer, source):
    real = mooncake(Path(f"real.{WRITERS[writer]}"), 3)
    Path("logs/a.jsonl").symlink_to(real.absolute())
    Path("linked").symlink_to("logs")
    refused(*writer.split(), source, "-o", real.name)
    refused(*writer.split(), source, "-o", f"new/../{real.name}")


def test_no_output_is_written_where_one_of_them_is_refused(refused):
    mooncake(Path("logs/a.csv"), 3)
    refused("tokens", "logs", "-o", "first.csv", "-o", "logs/a.csv")


def test_the_reports_figures_never_replace_a_source(refused):
    mooncake(Path("logs/tokens-joint.pdf"), 3)
    refused("report", "logs/*", "--figures", "logs")


def test_a_rotated_file_of_a_folder_is_a_source_too(refused):
    for name in ("app.jsonl", "app.jsonl.1"):
        mooncake(Path("logs", name), 3)
    refused("export", "mooncake", "logs", "-o", "logs/app.jsonl.1")


@pytest.mark.parametrize("write", [traceio.convert, analysis.report])
def test_a_selection_knows_its_files_after_a_change_of_folder(write, tmp_path, monkeypatch):
    log = mooncake(tmp_path / "a.jsonl", 3)
    monkeypatch.chdir(tmp_path)
    trace = traceio.read("a.jsonl").select(until=0.015)
    monkeypatch.chdir("..")
    with pytest.raises(traceio.TraceError, match="is a source"):
        write(trace, log)
    assert traceio.read(log).num_requests == 3


def test_a_converted_file_holds_no_path_of_its_source(tmp_path):
    traceio.convert(traceio.read(mooncake(tmp_path / "a.jsonl", 3)), tmp_path / "a.parquet")
    assert traceio.read(tmp_path / "a.parquet").files == (tmp_path / "a.parquet",)
    assert bytes(tmp_path) not in (tmp_path / "a.parquet").read_bytes()


def test_a_replay_never_writes_its_log_into_its_source(refused, loopback):
    mooncake(Path("logs/vllm.log"), 3)
    refused("replay", "logs/*", "--out", "logs", "--url", loopback().url)


def test_a_comparison_never_replaces_a_file_of_its_runs(refused, loopback):
    url = loopback().url
    for name in ("a", "b"):
        replay.run(mooncake(Path("t.jsonl"), 2), url=url, out=name, tokenizer=NO_TOKENIZER)
    refused("compare", "a", "b", "-o", "b/summary.json")
    refused("compare", "a", "b", "-o", "a/report.html")


def test_a_generation_refuses_a_folder_that_holds_its_source(tmp_path, loopback):
    (tmp_path / "data").mkdir()
    (source := tmp_path / "data/rows.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    with pytest.raises(traceio.TraceError, match=r"holds rows\.jsonl, which is being read"):
        generate(source, tmp_path, url=loopback().url, prompt_column="prompt", resume=True)


@pytest.mark.parametrize(("out", "joins"), [("logs/m.jsonl", True), ("m.jsonl", False)])
def test_a_note_names_an_output_that_the_next_read_would_count(tmp_path, monkeypatch, capsys, out, joins):
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    mooncake(Path("logs/a.jsonl"), 3)
    with pytest.raises(SystemExit, match="0"):
        run_command(_Verbs(), ["export", "mooncake", "logs", "-o", out])
    assert ("m.jsonl would be read as a part of this trace" in capsys.readouterr().err) == joins


def test_only_a_program_may_replace_a_converted_source(refused):
    old, new = (mooncake(Path(f"{rows}.jsonl"), rows) for rows in (2, 3))
    traceio.convert(traceio.read(old), "all.parquet")
    refused("convert", "all.parquet", str(new), "-o", "all.parquet")
    traceio.convert(traceio.read(["all.parquet", new]), "all.parquet")
    assert traceio.read("all.parquet").num_requests == 5

    traceio.read(old).requests.collect().write_parquet("own.parquet")
    with pytest.raises(traceio.TraceError, match="is a source"):
        traceio.convert(traceio.read("own.parquet"), "own.parquet")
