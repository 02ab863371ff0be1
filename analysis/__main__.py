from analysis.cli.commands import main
from traceio.cli.commandline import run_command

run_command(main, prog_name="python -m analysis")
