"""What is simulated: so many replicas of a profile's server, with the limits that the user changed."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import msgspec

from analysis.cache import sizes
from analysis.routing.rules import ROUTERS, check_replicas, rule_of
from replay.store.summary import ServerFacts
from traceio.common.errors import TraceError
from traceio.common.scalars import make_plain
from traceio.common.words import plural
from tracesim.profile import Profile, ServerLimits, check_limit, flag_of, load_profile

USUAL_GB_PER_S = 25.0  # about what one PCIe 4 link carries, and half of PCIe 5
_MOST_SEATS = 2**26  # in all replicas


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """Each field is the command's option of the same name. A limit left at None is the profile's."""

    profile: Profile | str | os.PathLike[str]
    replicas: int = 1
    router: str = ROUTERS[0]
    kv_blocks: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    async_scheduling: bool | None = None
    prefix_caching: bool | None = None
    offload_size: int | str | None = None
    offload_bandwidth: float | None = None
    kv_model: str | int | None = None

    def __post_init__(self) -> None:
        make_plain(self)
        check_replicas(self.replicas)
        rule_of(self.router)
        for name in ("async_scheduling", "prefix_caching"):
            if type(getattr(self, name)) not in (bool, type(None)):
                raise TraceError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        limits = self.limits
        if self.max_num_seqs and limits.max_num_seqs > limits.max_num_batched_tokens:
            raise TraceError(
                f"vLLM refuses more sequences ({limits.max_num_seqs:,}) than tokens in a step "
                f"({limits.max_num_batched_tokens:,}). Lower --max-num-seqs, or raise the other."
            )
        if self.replicas * limits.max_num_seqs > _MOST_SEATS:
            raise TraceError(f"--replicas times --max-num-seqs must be at most {_MOST_SEATS:,}.")
        self._check_offload()

    @cached_property
    def measured(self) -> Profile:
        return self.profile if isinstance(self.profile, Profile) else load_profile(self.profile)

    @property
    def name(self) -> str:
        return self.measured.model if isinstance(self.profile, Profile) else os.fspath(self.profile)

    @cached_property
    def limits(self) -> ServerLimits:
        given = {name: getattr(self, name, None) for name in ServerLimits.__struct_fields__}
        own = msgspec.structs.asdict(self.measured.limits)
        if tokens := self.max_num_batched_tokens:  # vLLM lowers its default likewise, and refuses more
            check_limit("max_num_batched_tokens", tokens)
            own["max_num_seqs"] = min(own["max_num_seqs"], tokens)
        return ServerLimits(**own | {name: value for name, value in given.items() if value is not None})

    @property
    def context(self) -> int:
        """vLLM does not start with a context that its cache cannot hold."""
        return min(self.limits.max_model_len, (self.limits.kv_blocks - 1) * self.limits.block_size)

    @cached_property
    def offload_blocks(self) -> int:
        return 0 if self.offload_size is None else self._units.blocks(self.offload_size)

    @property
    def gb_per_s(self) -> float:
        return USUAL_GB_PER_S if self.offload_bandwidth is None else self.offload_bandwidth

    @property
    def load_block_s(self) -> float:
        block_bytes = (
            self.limits.block_size * (self._units.bytes_per_token or 0) if self.offload_blocks else 0
        )
        return block_bytes / (self.gb_per_s * 1e9)

    def server(self) -> ServerFacts:
        profile, limits = self.measured, self.limits
        same = ("block_size", "prefix_caching", "max_num_seqs", "max_num_batched_tokens", "async_scheduling")
        return ServerFacts(
            model=profile.model,
            version=profile.vllm_version,
            hardware=profile.hardware,
            dummy_weights=profile.dummy_weights,
            max_model_len=self.context,
            num_blocks=limits.kv_blocks,
            **{name: getattr(limits, name) for name in same},
        )

    def describe(self) -> Iterator[str]:
        profile, limits = self.measured, self.limits
        card = f" on {profile.hardware}" if profile.hardware else ""
        yield f"{plural(self.replicas, 'simulated replica')} of {profile.model}{card}"
        yield (
            f"each with {limits.kv_blocks:,} blocks of {limits.block_size} tokens, context {self.context:,}, "
            f"{limits.max_num_seqs:,} sequences, {limits.max_num_batched_tokens:,} tokens a step"
            f"{'' if limits.prefix_caching else ', prefix caching off'}"
            f"{'' if limits.async_scheduling else ', synchronous scheduling'}"
        )
        if self.offload_blocks:
            yield f"and a CPU tier of {self.offload_blocks:,} blocks at {self.gb_per_s:g} GB/s"

    @cached_property
    def _units(self) -> sizes.Units:
        shape = self.kv_model or sizes.built_in(self.measured.model)
        if shape is None:
            raise TraceError(
                f"A CPU tier needs the KV shape of {self.measured.model}. Give --kv-model: "
                "a name such as Qwen3-32B, a config.json, or the bytes a token."
            )
        return sizes.Units(self.limits.block_size, sizes.bytes_per_token(shape))

    def _check_offload(self) -> None:
        if self.offload_size is None:
            for name in ("offload_bandwidth", "kv_model"):
                if getattr(self, name) is not None:
                    raise TraceError(f"{flag_of(name)} describes a CPU tier. Give its --offload-size too.")
        elif not self.offload_blocks:
            raise TraceError(f"--offload-size {self.offload_size} holds no block. Give a size such as 64GiB.")
        elif (
            str(self.offload_size).strip().isdecimal()
        ):  # vLLM's own option counts GiB, and our others blocks
            raise TraceError(
                f"Give --offload-size a unit: {self.offload_size}GiB or {self.offload_size}blocks."
            )
        elif not self.limits.prefix_caching:
            raise TraceError("The simulator does not model a CPU tier without prefix caching.")
        if not (isinstance(self.gb_per_s, int | float) and 1e-3 <= self.gb_per_s < math.inf):
            raise TraceError(f"--offload-bandwidth must be 0.001 GB/s or more, not {self.gb_per_s!r}.")
