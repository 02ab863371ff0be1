"""The `datasys-trace` command: the verbs of all the packages, each imported when it is asked for."""

import importlib
import sys
from pathlib import Path

import click

_GROUPS = {
    "traceio.cli.commands": [
        "download",
        "check",
        "convert",
        "bucketize",
        "reshape",
        "export",
        "publish",
        "synth",
    ],
    "analysis.cli.commands": ["summary", "latency", "tokens", "arrivals", "sessions", "reuse", "report"],
    "tracesim.cli": ["calibrate", "simulate", "plan", "sweep"],
}
_COMMANDS = {"replay": "replay.cli", "compare": "replay.compare", "generate": "replay.generate.command"}
_HELP = "Load, analyse, replay and simulate LLM serving traces."
_EPILOG = """\b
To try it with no download, name the synthetic trace `sample`:
  datasys-trace report sample
  datasys-trace simulate sample --profile h100-qwen3-32b
  datasys-trace plan sample --profile h100-qwen3-32b --slo ttft_p99=2s"""


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*(verb for verbs in _GROUPS.values() for verb in verbs), *_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        for module, verbs in _GROUPS.items():
            if cmd_name in verbs:
                return importlib.import_module(module).main.get_command(ctx, cmd_name)
        return importlib.import_module(_COMMANDS[cmd_name]).main if cmd_name in _COMMANDS else None


def main() -> None:
    # Ours come first, even where PYTHONPATH holds a user's own analysis.py or replay.py.
    sys.path.insert(0, str(Path(__file__).parent))
    from traceio.common.loading import lasting

    with lasting():
        from traceio.cli.commandline import run_command

        if sys.argv[1:2] == ["replay"]:  # its first request waits for this
            importlib.import_module(_COMMANDS["replay"])
    run_command(_Verbs("datasys-trace", help=_HELP, epilog=_EPILOG))
