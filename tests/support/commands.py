"""Running scripts as users do, under a deadline, and checking that they leave no process behind."""

import os
import runpy
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from tests.support.ranks import free_port, on_ranks

ROOT = Path(__file__).parents[2]


def torchrun(nodes, processes, *arguments):
    """One command for each node."""
    options = [
        f"--nnodes={nodes}",
        f"--nproc-per-node={processes}",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    return [["-m", "torch.distributed.run", *options, f"--node-rank={node}", *arguments] for node in range(nodes)]


def run_python(*commands, deadline=240):
    """Run Python with each list of arguments, side by side. Returns the exit codes and all that they printed."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = {**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    environment.pop("MASTER_PORT", None)
    end, started = time.monotonic() + deadline, set()
    with ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("a+"))
        stack.callback(_kill, started)
        roots = [
            psutil.Popen(
                [sys.executable, *map(str, command)], env=environment, stdout=log, stderr=log, start_new_session=True
            )
            for command in commands
        ]
        started.update(roots)
        while (running := [root for root in roots if root.poll() is None]) and time.monotonic() < end:
            for root in running:
                with suppress(psutil.NoSuchProcess):
                    started.update(root.children(recursive=True))
            time.sleep(0.2)
        end = min(end, time.monotonic() + 15)
        while (left := list(filter(_is_alive, started))) and time.monotonic() < end:
            time.sleep(0.2)
        log.seek(0)
        output = log.read()
        assert not left, f"Still running: {left}\n{output}"
        return [root.returncode for root in roots], output


def run_script(path, *arguments, ranks=1):
    """Run a script on ranks that have imported torch already, which saves most of the time. Returns rank 0's output."""
    on_ranks(_as_main, ranks, str(path), arguments, deadline=240)
    return Path("rank0.log").read_text()


def _as_main(rank, path, arguments):
    sys.argv = [path, *arguments]
    with open(f"rank{rank}.log", "w") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    runpy.run_path(path, run_name="__main__")
    sys.stdout.flush()


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
