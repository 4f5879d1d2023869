"""Reads the memory that XLA plans for a program, and the memory that a process has used."""

from pathlib import Path

import jax

KIB = 2**10
MIB = 2**20
GIB = 2**30


def get_planned_device_bytes(program: jax.stages.Compiled) -> int:
    """Returns the peak bytes of `program` on one device."""
    plan = program.memory_analysis()
    assert plan is not None
    unaliased_output_bytes = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return int(plan.argument_size_in_bytes + unaliased_output_bytes + plan.temp_size_in_bytes)


def get_planned_host_bytes(program: jax.stages.Compiled) -> int:
    """Returns the peak bytes of `program` in pinned host memory, for one device."""
    plan = program.memory_analysis()
    assert plan is not None
    unaliased_output_bytes = plan.host_output_size_in_bytes - plan.host_alias_size_in_bytes
    return int(
        plan.host_argument_size_in_bytes + unaliased_output_bytes + plan.host_temp_size_in_bytes
    )


def get_temporary_bytes(program: jax.stages.Compiled) -> int:
    plan = program.memory_analysis()
    assert plan is not None
    return int(plan.temp_size_in_bytes)


def get_peak_device_bytes() -> int:
    """Returns this process's peak on the first device. On a CPU that is its resident memory."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        return get_peak_resident_bytes()
    stats = device.memory_stats()
    # A TPU counts a program's temporaries as reserved, and not as in use.
    return int(stats["peak_bytes_in_use"] + stats.get("peak_bytes_reserved", 0))


def get_peak_resident_bytes() -> int:
    # getrusage would include the parent process's peak.
    lines = Path("/proc/self/status").read_text().splitlines()
    values = dict(line.split(":", 1) for line in lines)
    return int(values["VmHWM"].removesuffix("kB")) * KIB
