"""The command-line options that describe an `Engine`."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

import click

from replay.backends.engine import Engine

_COUNT = click.IntRange(min=1)
_OPTIONS = [
    click.option("--model", help="The served model. Default: the server's, or one that fits this machine."),
    click.option("--tokenizer", help="A local folder or a Hub name. Default: the model's."),
    click.option(
        "--engine",
        "kind",
        type=click.Choice(["server", "offline"]),
        default="server",
        help="offline runs vllm.LLM in this process, with no server.",
    ),
    click.option("--dtype", help="The weights' type, such as bfloat16."),
    click.option("--tensor-parallel-size", "tensor_parallel", type=_COUNT, help="Default: from the GPUs."),
    click.option(
        "--gpu-memory-utilization",
        "gpu_memory",
        type=click.FloatRange(0, 1, min_open=True),
        help="The share of each GPU's memory that vLLM takes.",
    ),
    click.option("--max-model-len", type=_COUNT, help="The context length. Default: the longest that fits."),
    click.option("--reasoning-parser", help="vLLM's parser for reasoning, such as qwen3."),
    click.option("--dummy-weights", is_flag=True, help="Random weights: no download, real timing."),
    click.option(
        "--enforce-eager/--no-enforce-eager", "eager", default=None, help="Skip compiling the model."
    ),
    click.option("--prefix-caching/--no-prefix-caching", default=None, help="Default: vLLM's, which is on."),
    click.option("--max-num-seqs", type=_COUNT, help="The most requests in one engine step."),
    click.option("--max-num-batched-tokens", type=_COUNT, help="The most tokens in one engine step."),
    click.option("--engine-seed", type=int, help="The engine's own random seed."),
    click.option("--trust-remote-code", is_flag=True, help="Run code that comes with the model."),
    click.option("--vllm-command", help="What stands in for the word `vllm` when the server is started."),
]


class EngineCommand(click.Command):
    """A command that passes whatever follows `--` on to vLLM."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        end = args.index("--") if "--" in args else len(args)
        ctx.meta["vllm_args"] = tuple(args[end + 1 :])
        return super().parse_args(ctx, args[:end])

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- VLLM ARGUMENTS]"]


def engine_options(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to an `EngineCommand`, and hand its callback one `engine`."""

    @functools.wraps(callback)
    def with_engine(*args: Any, engine_seed: int | None, **options: Any) -> Any:
        names = [field.name for field in fields(Engine) if field.name not in ("seed", "vllm_args")]
        engine = Engine(
            seed=engine_seed,
            vllm_args=click.get_current_context().meta["vllm_args"],
            **{name: options.pop(name) for name in names},
        )
        return callback(*args, engine=engine, **options)

    for option in reversed(_OPTIONS):
        with_engine = option(with_engine)  # type: ignore[assignment]
    return with_engine


def given_options(engine: Engine) -> Iterator[tuple[str, list[str]]]:
    """Each field that is not at its default, with the words that set it on a command line."""
    for option in click.command()(engine_options(lambda: None)).params:
        name = str(option.name).removeprefix("engine_")
        if (value := getattr(engine, name)) != getattr(Engine, name):
            flag = (option.secondary_opts if value is False else option.opts)[0]
            yield name, [flag] if isinstance(value, bool) else [flag, str(value)]
    if engine.vllm_args:
        yield "vllm_args", ["--", *engine.vllm_args]
