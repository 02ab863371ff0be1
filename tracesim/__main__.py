from traceio.cli.commandline import run_command
from tracesim.cli import main

if __name__ == "__main__":
    run_command(main, prog_name="python -m tracesim")
