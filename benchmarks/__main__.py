"""Run every benchmark at full size: python -m benchmarks [MOONCAKE_CONVERSATION_TRACE]"""

import subprocess
import sys
from pathlib import Path

from benchmarks.harness import ROOT
from replay.backends.gpus import visible_gpus


def main(arguments: list[str]) -> None:
    if len(arguments) > 1 or any(argument.startswith("-") for argument in arguments):
        sys.exit(__doc__)
    mooncake = [f"--mooncake={Path(file).resolve()}" for file in arguments]
    runs = [
        ["reading", "engines"],
        ["reading", "speed"],
        ["reading", "cores"],
        ["reading", "real-size"],
        ["gateway_logs"],
        ["past_memory", "growth"],
        ["past_memory", "billion"],
        ["reuse", *mooncake],
        ["bucketing", "speed"],
        ["bucketing", "memory", "--stand-in"],
        ["replaying"],
        ["workers"],
        ["turns"],
        ["routing", *mooncake],
        ["generating"],
        ["planning", *mooncake],
        ["accuracy"],
        ["simulating", *mooncake],
    ]
    if visible_gpus():
        runs.append(["gpu", *mooncake])
    else:
        print("There is no GPU, so benchmarks.gpu is left out.")
    short = [
        " ".join([name, *words])
        for name, *words in runs
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}", *words], cwd=ROOT).returncode
    ]
    if short:
        sys.exit(f"failed, or missed a target: {'; '.join(short)}")


if __name__ == "__main__":
    main(sys.argv[1:])
