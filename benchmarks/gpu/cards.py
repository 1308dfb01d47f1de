"""Compiling for an H100 that is not there, and adding up the launches and bytes of the result.

This needs `jax[cuda13]` 0.11 or later, and no GPU.
"""

import collections
import dataclasses
import math
import os
import re

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

import jax
from jax.experimental import topologies

_DESCRIPTION = """
    platform_name: "CUDA"
    device_description_str: "NVIDIA H100 80GB HBM3"
    runtime_version { major: 13 }
    dnn_version_info { major: 9 minor: 22 }
    gpu_device_info {
        cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
        core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
        device_memory_size: 84825604096  memory_bandwidth: 3350000000000  l2_cache_size: 52428800
        shared_memory_per_core: 233472
        shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
        registers_per_core_limit: 65536  registers_per_block_limit: 65536
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    }
"""
_NO_LAUNCH = "after-all bitcast constant get-tuple-element opt-barrier parameter tuple"
_LINE = re.compile(
    r"%(?P<name>\S+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)\((?P<operands>.*?)\)(?P<rest>.*)"
)
_NAME = r"%([\w.-]+)"


def compile_for_h100(function, *arguments):
    """`function`, compiled for arguments of these shapes and types."""
    found = topologies.get_topology_desc(
        "h100", "cuda", target_config=_DESCRIPTION, topology="1x1x1"
    )
    where = jax.sharding.SingleDeviceSharding(found.devices[0])
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), arguments
    )
    # Autotuning would have to run the products.
    options = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    return jax.jit(function).lower(*placed).compile(options)


def _size(type_text):
    """The bytes of an array or a tuple, without the scratch space that libraries return."""
    arrays = re.findall(r"\b(?!s8\[\d+\])[a-z]+(\d*)\[([\d,]*)\]", type_text)
    return sum(
        int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", n))) for bits, n in arrays
    )


@dataclasses.dataclass
class _Program:
    """The instructions of each computation in XLA's text."""

    computations: dict
    sizes: dict

    def moved(self, line):
        reads = [self.sizes[name] for name in re.findall(_NAME, line["operands"])]
        written = self.sizes[line["name"]]
        if "dynamic_update_slice" in line["name"]:  # in place: only the update moves
            return 2 * sum(size for size in reads if size < written)
        if "dynamic_slice" in line["name"] or "gather" in line["name"]:
            return 2 * written
        return sum(reads) + written

    def of_line(self, line):
        rest = line["rest"].partition("metadata=")[0]
        if line["opcode"] == "while":
            trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', line["rest"])
            once = self.total(re.search("body=" + _NAME, rest)[1])
            return {name: count * (int(trips[1]) if trips else 1) for name, count in once.items()}
        if line["opcode"] in ("call", "conditional"):
            branches = [name for name in re.findall(_NAME, rest) if name in self.computations]
            return max(map(self.total, branches), key=lambda counts: counts["bytes"])
        return {"launches": 1, "bytes": self.moved(line)}

    def total(self, computation):
        counts = collections.Counter()
        for line in self.computations[computation]:
            if line["opcode"] not in _NO_LAUNCH.split():
                counts.update(self.of_line(line))
        return counts


def launches_and_bytes(compiled):
    """What one call launches, and what those launches read and write.

    A loop of unknown length counts once, a branch as its dearest side, and a call of cuSOLVER,
    cuBLAS or cuFFT as one launch that reads its operands once.
    """
    program, current = _Program(collections.defaultdict(list), {}), None
    for text in compiled.as_text().splitlines():
        if heading := re.match(r"(ENTRY )?%(\S+) \(", text):
            current = "entry" if heading[1] else heading[2]
        elif line := _LINE.search(text):
            program.computations[current].append(line)
            program.sizes[line["name"]] = _size(line["type"])
    counts = program.total("entry")
    return counts["launches"], counts["bytes"]
