"""Whether a replay beats nested autograd on a GPU or another accelerator.

The host queues kernels while the device runs them, so a call takes as long as the slower of the two. Up to about
100,000 points that is the host, whose time follows the number of launches and not the number of points.

The constants are fitted to the counts of ``benchmarks/gpu_model.py``, which also checks the choices.
"""

from typing import NamedTuple

import torch

from lightning_inputgrad.ops._forward.program import Program

# Roughly an H100 in float32. A slower card makes the replay the better choice at fewer points.
_BYTES_PER_SECOND = 2.5e12
_FLOPS_PER_SECOND = 40e12
# What the tape takes for each step of a call that follows no script.
_TAPE_SECONDS = 100e-6
# Assumed where torch does not tell the size of the memory.
_USUAL_MEMORY_BYTES = 2**33


class _Rates(NamedTuple):
    """What an engine does for each step of a program. A pass is one of autograd's, or one Taylor coefficient."""

    launches: float
    launches_in_pass: float
    # The host's Python, and 5 us for the launch itself.
    seconds_per_launch: float
    # In each pass: reads and writes for each number of the step's result, and flops for each multiply-add.
    accesses: float
    flops: float


# By whether the weights train.
_AUTOGRAD = {
    True: _Rates(launches=0, launches_in_pass=6, seconds_per_launch=12e-6, accesses=14, flops=6),
    False: _Rates(launches=0, launches_in_pass=1.6, seconds_per_launch=16e-6, accesses=3.6, flops=2),
}
_REPLAY = {
    True: _Rates(launches=4.5, launches_in_pass=2.7, seconds_per_launch=23e-6, accesses=12, flops=6),
    False: _Rates(launches=3.2, launches_in_pass=0.45, seconds_per_launch=27e-6, accesses=4.3, flops=2),
}


def autograd_seconds(program: Program, passes: int, points: int, trains: bool) -> float:
    rates = _AUTOGRAD[trains]
    return max(_host_seconds(rates, program, passes), _device_seconds(rates, program, passes, points))


def replay_seconds(program: Program, passes: int, points: int, trains: bool, chunks: int, is_followed: bool) -> float:
    rates = _REPLAY[trains]
    recording = 0 if is_followed else _TAPE_SECONDS * program.size.steps
    host = chunks * _host_seconds(rates, program, passes) + recording
    return max(host, _device_seconds(rates, program, passes, points))


def memory_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else _USUAL_MEMORY_BYTES


def _host_seconds(rates: _Rates, program: Program, passes: int) -> float:
    return program.size.steps * (rates.launches + rates.launches_in_pass * passes) * rates.seconds_per_launch


def _device_seconds(rates: _Rates, program: Program, passes: int, points: int) -> float:
    moving = rates.accesses * program.size.entries * program.dtype.itemsize / _BYTES_PER_SECOND
    multiplying = rates.flops * program.size.multiply_adds / _FLOPS_PER_SECOND
    return passes * points * (moving + multiplying)
