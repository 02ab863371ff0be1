"""Uploading to the Hub and reading from it, against a stand-in on loopback."""

import json

import pytest

from tests.replay.generate.hub_stand_in import Hub
from tests.replay.text_support import ask, load, run_module, write_rows


@pytest.fixture
def hub():
    with Hub() as server:
        yield server
        server.shutdown()


@pytest.fixture
def server(loopback):
    return loopback(natural_tokens=2)


@pytest.fixture
def generate(hub, server, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [ask(f"question {n}") for n in range(5)])

    def run(*arguments, source=rows, out="out", token="hf_writer"):
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
            "HF_TOKEN": token,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "1",
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            # `datasets` also asks a viewer on a subdomain; as its proxy, the stand-in gets that too.
            **dict.fromkeys(("http_proxy", "HTTP_PROXY"), hub.url),
            **dict.fromkeys(("no_proxy", "NO_PROXY"), ""),
        }
        return run_module("replay.generate", source, tmp_path / out, "--url", server.url, *arguments, env=env)

    return run


def test_an_upload_is_private_and_can_be_the_next_source(generate, hub, tmp_path):
    hub.private["someone/answers"] = True
    hub.files["someone/answers"] = {"data/train-00001-of-00002.parquet": b"stale", "notes.md": b"kept"}
    done = generate("--push-to-hub", "answers", "--json")
    assert json.loads(done.stdout)["pushed_to"] == f"{hub.url}/datasets/someone/answers"
    names = ("README.md", f"data/{next(tmp_path.glob('out/data/*')).name}")
    uploaded = {name: (tmp_path / "out" / name).read_bytes() for name in names}
    assert hub.files["someone/answers"] == uploaded | {"notes.md": b"kept"}
    assert b"hf_writer" not in uploaded["README.md"]

    for out, limit in (("whole", ()), ("sample", ("--max-samples", 2))):
        done = generate(
            "--output-column", "second", *limit, "--push-to-hub", out, source="someone/answers", out=out
        )
        assert done.returncode == 0, done.stderr
        rows = load(tmp_path / out)
        assert (len(rows), rows.column_names) == (2 if limit else 5, ["messages", "outputs", "second"])
        assert hub.private[f"someone/{out}"] is True


@pytest.mark.parametrize(
    ("token", "repo", "message"),
    [
        ("", "answers", "needs a Hugging Face token"),
        ("hf_unknown", "answers", "did not accept the token"),
        ("hf_reader", "answers", "can only read"),
        ("hf_writer", "others/answers", "Cannot create the data set others/answers"),
        ("hf_writer", "someone/open", "exists and is public"),
    ],
)
def test_an_upload_that_cannot_be_made_stops_before_any_generation(
    generate, hub, server, token, repo, message
):
    hub.private["someone/open"], hub.files["someone/open"] = False, {}
    done = generate("--push-to-hub", repo, token=token)
    assert (done.returncode, server.stats()["requests"]) == (2, 0)
    assert message in done.stderr and "Traceback" not in done.stderr


def test_a_failed_upload_is_repeated_without_generating_again(generate, hub, server):
    hub.refuse_commits = True
    done = generate("--push-to-hub", "answers", "--public")
    assert done.returncode == 2 and "--resume" in done.stderr
    hub.refuse_commits = False
    assert generate("--push-to-hub", "answers", "--public", "--resume").returncode == 0
    assert (hub.private["someone/answers"], len(hub.files["someone/answers"])) == (False, 2)
    assert server.stats()["requests"] == 5
