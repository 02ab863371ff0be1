"""Made-up profiles whose times can be worked out by hand."""

from tracesim.profile import Covered, FitError, Fitted, Profile, ServerLimits, StepTime


def flat(curve_ms=None, terms=None, **limits):
    """Every step takes 10 ms and nothing else takes any time, unless `curve_ms` or `terms` say so."""
    usual = {"kv_blocks": 1000, "max_model_len": 2048, "max_num_seqs": 8, "max_num_batched_tokens": 2048}
    free = dict.fromkeys(StepTime.__struct_fields__[1:], 0.0)
    return Profile(
        model="made-up",
        limits=ServerLimits(block_size=16, **usual | {"async_scheduling": False} | limits),
        step_time=StepTime(curve_ms or {1: 10.0, 2048: 10.0}, **free | (terms or {})),
        covered=Covered(8, 2048, 16_000, 2048),
        fit=Fitted(1, 1, FitError(0, 0, 0)),
    )
