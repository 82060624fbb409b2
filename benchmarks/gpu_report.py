"""Runs the smoke test, the benchmarks and the GPU tests on this machine's cards, and prints a report in Markdown.

It takes at most ten minutes, and installs nothing. It needs torch, pytorch-lightning and pytest.
"""

import argparse
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch
from measuring import print_table

ROOT = Path(__file__).parents[1]
PYTEST = ["-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider", "-m", "gpu"]
LINES_OF_A_FAILURE = 25


class Part(NamedTuple):
    name: str
    arguments: list[str]
    # Together they stay below ten minutes. A part may also use what the earlier ones have left.
    seconds: int
    shows_output: bool = False


def parts(simulates: bool) -> list[Part]:
    pytest = [*PYTEST, "--simulate-gpu"] if simulates else PYTEST
    smoke = [*pytest, "tests/gpu", "-k", "smoke"] if simulates else ["-m", "tests.smoke"]
    sizes = ["--problems", "0", "2", "5", "6", "--measure-up-to", "1024" if simulates else "262144"]
    return [
        Part("Smoke test", smoke, 130),
        Part("Benchmarks", ["benchmarks/gpu_model.py", "--rounds", "5", *sizes], 130, shows_output=True),
        Part("GPU tests", [*pytest, "--ignore=tests/programs", "tests", "-k", "not smoke"], 310),
    ]


def run(part: Part, deadline: float) -> tuple[str, str]:
    """The outcome and the output."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    with tempfile.TemporaryFile("w+") as log:
        # A session of its own, so that its ranks end with it.
        process = subprocess.Popen(
            [sys.executable, *part.arguments], cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            outcome = "failed" if process.wait(deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "stopped at its time limit"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return outcome, log.read()


def machine(simulates: bool) -> list[list[str]]:
    cards = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    driver = "unknown"
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader"]
        driver = subprocess.run(query, capture_output=True, text=True, timeout=10).stdout.strip()
    return [
        ["Cards", "none: this is a rehearsal on the simulated device" if simulates else ", ".join(cards)],
        ["Driver", driver],
        ["CUDA", str(torch.version.cuda)],
        ["Python", platform.python_version()],
        *([name, version(name)] for name in ("torch", "pytorch-lightning", "torchmetrics")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulate", action="store_true", help="rehearse on the simulated device of the tests")
    simulates = parser.parse_args().simulate
    if not (simulates or torch.cuda.is_available()):
        raise SystemExit(
            f"There is no GPU that torch {torch.__version__} can use, so nothing was run. "
            "`make gpu-report ARGS=--simulate` rehearses the report on a simulated device."
        )
    rows = machine(simulates)
    details = []
    deadline = time.monotonic()
    has_passed = True
    for part in parts(simulates):
        print(f"Running: {part.name}", file=sys.stderr, flush=True)
        began = time.monotonic()
        deadline += part.seconds
        outcome, output = run(part, deadline)
        lines = output.strip().splitlines() or [""]
        summary = f": {lines[-1]}" if "pytest" in part.arguments else f" in {time.monotonic() - began:.0f} s"
        rows.append([part.name, outcome + summary])
        if part.shows_output:
            details.append("\n".join(lines))
        elif outcome != "passed":
            details.append("\n".join([f"{part.name}:", "```", *lines[-LINES_OF_A_FAILURE:], "```"]))
        has_passed &= outcome == "passed"
    print_table(["GPU report of lightning_inputgrad", ""], rows)
    print("", *details, sep="\n\n")
    sys.exit(not has_passed)


if __name__ == "__main__":
    main()
