from traceio.common.loading import lasting

with lasting():
    from replay.cli import main
    from traceio.cli.commandline import run_command

if __name__ == "__main__":
    run_command(main, prog_name="python -m replay")
