"""Compiling for a GPU that is not there, and adding up the launches and bytes of the result.

Compiling needs `jax[cuda13]` 0.11 or later, and no GPU.
"""

import collections
import dataclasses
import math
import re
from typing import NamedTuple

import jax
from jax.experimental import topologies


class Card(NamedTuple):
    """What XLA must know of a GPU. Its other limits are taken to be an H100's."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    gibibytes: int
    gigabytes_per_second: int
    shared_kibibytes: int


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 15, 320, 64),
    "a100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 79, 2039, 163),
    "l4": Card("NVIDIA L4", (8, 9), 58, 22, 300, 99),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 79, 3350, 227),
    "b200": Card("NVIDIA B200", (10, 0), 148, 178, 7672, 227),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 31, 1792, 99),
}
_DESCRIPTION = """
    platform_name: "CUDA"
    device_description_str: "{card.name}"
    runtime_version {{ major: 13 }}
    dnn_version_info {{ major: 9 minor: 22 }}
    gpu_device_info {{
        cuda_compute_capability {{
            major: {card.capability[0]}  minor: {card.capability[1]}  feature_extension: {features}
        }}
        core_count: {card.multiprocessors}  fpus_per_core: 128  clock_rate_ghz: 1.98
        device_memory_size: {memory}  memory_bandwidth: {bandwidth}  l2_cache_size: 52428800
        shared_memory_per_core: {shared_per_core}
        shared_memory_per_block: 49152  shared_memory_per_block_optin: {shared}
        registers_per_core_limit: 65536  registers_per_block_limit: 65536
        threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
        block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
    }}
"""
_NO_LAUNCH = "after-all bitcast constant fusion-done get-tuple-element opt-barrier parameter tuple"
_LINE = re.compile(
    r"%(?P<name>\S+) = (?P<type>\(.*?\)|\S+) (?P<opcode>[\w-]+)\((?P<operands>.*?)\)(?P<rest>.*)"
)
_NAME = r"%([\w.-]+)"


def absent_devices(name, count=1):
    """Devices of the card with this name, for which JAX can compile but not run."""
    card = CARDS[name]
    description = _DESCRIPTION.format(
        card=card,
        features="ACCELERATED_FEATURES" if card.capability >= (9, 0) else "NONE",
        memory=card.gibibytes * 2**30,
        bandwidth=card.gigabytes_per_second * 10**9,
        shared=card.shared_kibibytes * 1024,
        shared_per_core=(card.shared_kibibytes + 1) * 1024,
    )
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        name, "cuda", target_config=description, topology=shape
    ).devices


def compile_for(device, function, *arguments):
    """`function`, compiled for arguments of these shapes and types."""
    where = jax.sharding.SingleDeviceSharding(device)
    placed = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), arguments
    )
    with jax.default_device(device):  # for whose card Mosaic generates code
        lowered = jax.jit(function).lower(*placed)
    # Autotuning would have to run the products.
    return lowered.compile({"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False})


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
    use_expected: bool

    def moved(self, line):
        reads = [self.sizes[name] for name in re.findall(_NAME, line["operands"])]
        written, name = self.sizes[line["name"]], line["name"]
        if line["opcode"] == "fusion-start":  # its type repeats its operands
            written = _size(line["type"].partition("), ")[2].rpartition(", ")[0])
            name = re.search("calls=" + _NAME, line["rest"])[1]
        if "dynamic_update_slice" in name:  # in place: only the update moves
            return 2 * sum(size for size in reads if size < written)
        if "dynamic_slice" in name or "gather" in name:
            return 2 * written
        return sum(reads) + written

    def of_loop(self, rest):
        once = self.total(re.search("body=" + _NAME, rest)[1])
        steps = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
        if self.use_expected and not steps:
            steps = re.search(r'expected_(\d+)_steps\)*/while"', rest)
        if not steps:
            return once + collections.Counter(open_loops=1)
        repeated = {name: int(steps[1]) * once[name] for name in ("launches", "bytes")}
        return collections.Counter(repeated, open_loops=once["open_loops"])

    def of_line(self, line):
        if line["opcode"] == "while":
            return self.of_loop(line["rest"])
        if line["opcode"] in ("call", "conditional"):
            named = re.findall(_NAME, line["rest"].partition("metadata=")[0])
            branches = [name for name in named if name in self.computations]
            return max(map(self.total, branches), key=lambda counts: counts["bytes"])
        return {"launches": 1, "bytes": self.moved(line)}

    def total(self, computation):
        counts = collections.Counter()
        for line in self.computations[computation]:
            if line["opcode"] not in _NO_LAUNCH.split():
                counts.update(self.of_line(line))
        return counts


def count(text, use_expected=True):
    """The "launches" of one call of a compiled program, their "bytes", and its "open_loops".

    A loop is multiplied by its length, or with `use_expected` by the length that `loops` was told
    to expect. Any other is open, and counts once. A branch counts as its dearest side, and a call
    of cuSOLVER, cuBLAS or cuFFT as one launch that reads its operands once.
    """
    program, current = _Program(collections.defaultdict(list), {}, use_expected), None
    for row in text.splitlines():
        if heading := re.match(r"(ENTRY )?%(\S+) \(", row):
            current = "entry" if heading[1] else heading[2]
        elif line := _LINE.search(row):
            program.computations[current].append(line)
            program.sizes[line["name"]] = _size(line["type"])
    return program.total("entry")
