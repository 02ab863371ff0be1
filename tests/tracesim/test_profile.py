import json

import pytest

from tests.tracesim.profiles import flat
from traceio import TraceError
from tracesim.profile import SHIPPED, load_profile


@pytest.mark.parametrize("name", ["h100-qwen3-32b", "h100-qwen3-8b"])
def test_shipped_profiles_say_what_they_were_measured_on(name):
    profile = load_profile(name)
    assert (profile.dummy_weights, profile.gpus, profile.warnings) == (True, 1, [])
    assert "H100" in profile.hardware and profile.vllm_version


def test_a_profile_opens_as_it_was_saved_also_after_an_editor_added_a_mark_and_line_ends(tmp_path):
    path = tmp_path / "card.json"
    flat().save(path)
    assert load_profile(path) == flat()
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load_profile(path) == flat()


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (None, {"format_version": 2, "more": 1}, "has format 2, and this release reads 1"),
        (None, {"limits": None}, r"\$.limits"),
        ("limits", {"max_num_seqs": 0}, "--max-num-seqs must be a whole number from 1"),
        ("limits", {"speculative_tokens": 3}, "unknown field `speculative_tokens`"),
        ("step_time", {"curve_ms": {"1": 20, "64": 10}}, "never fall"),
        ("step_time", {"curve_ms": {"1": 0}}, "curve_ms"),
        ("step_time", {"delay_ms": -1}, "delay_ms"),
    ],
)
def test_a_changed_profile_is_refused_with_the_place(tmp_path, part, change, message):
    stored = json.loads((SHIPPED / "h100-qwen3-8b.json").read_text())
    (stored[part] if part else stored).update(change)
    (tmp_path / "card.json").write_text(json.dumps(stored))
    with pytest.raises(TraceError, match=f"card.json.*{message}"):
        load_profile(tmp_path / "card.json")


@pytest.mark.parametrize(
    "content", [b"", b'{"format_version": 1, "mod', b"\xff\xfe", b"[" * 100_000], ids=len
)
def test_a_damaged_profile_is_refused(tmp_path, content):
    (tmp_path / "card.json").write_bytes(content)
    with pytest.raises(TraceError, match="is not a whole profile"):
        load_profile(tmp_path / "card.json")


def test_a_missing_profile_names_the_shipped_ones():
    with pytest.raises(TraceError, match=r"no profile h100.*h100-qwen3-32b, h100-qwen3-8b"):
        load_profile("h100")
