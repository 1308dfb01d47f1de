"""Whether Mosaic kernels may run on these GPUs.

Where Mosaic cannot compile or load a kernel, it ends the process and raises nothing. So it is used
only with the cards, toolkits and versions of jax that are known to suit it.
"""

import functools
import os
import re
import shutil
import subprocess
import sys
import warnings
from collections.abc import Sequence
from typing import Any

import jax

MOSAIC_SETTING = "SPLINTERJAX_MOSAIC"

Version = tuple[int, ...]

# Each compute capability that Mosaic serves, with the oldest CUDA toolkit to trust for it.
_OLDEST_TOOLKITS = dict.fromkeys(["8.0", "8.6", "8.9", "9.0"], (12, 4)) | {
    "10.0": (12, 8),
    "10.3": (12, 9),
    "12.0": (12, 8),
    "12.1": (12, 9),
}
# Earlier versions lack older cards, and under a mesh they take any card for a Hopper.
_ANY_CARD_FROM, _HOPPER = (0, 11, 2), "9.0"


def _find_assembler() -> str | None:
    """The `ptxas` that Mosaic will take. It looks in pip's packages last."""
    packages = [f"{root}/nvidia/{name}/bin" for root in sys.path for name in ("cu13", "cuda_nvcc")]
    folders = [*os.get_exec_path(), "/usr/local/cuda/bin", "/opt/cuda/bin", *packages]
    return shutil.which("ptxas", path=os.pathsep.join(folders))


def _release(assembler: str) -> Version:
    """The toolkit's version, or nothing if the program does not say."""
    try:
        said = subprocess.run([assembler, "--version"], capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ()
    found = re.search(rb"release (\d+)\.(\d+)", said)
    return tuple(map(int, found.groups())) if found else ()


@functools.cache
def _toolkit_suits(capability: str, runtime: int) -> bool:
    """A toolkit that is too old lacks the card, and one too new outruns the driver."""
    oldest, assembler = _OLDEST_TOOLKITS[capability], _find_assembler()
    if assembler and oldest <= _release(assembler) < (runtime + 1,):
        return True
    warnings.warn(
        f"This GPU's fastest kernels need a `ptxas` from CUDA {oldest[0]}.{oldest[1]} to "
        f"{runtime}.x, and the first one found is {assembler or 'missing'}. XLA's slower kernels "
        "will run instead. Put a suitable one first on PATH, such as that of jax's `cuda` extra.",
        RuntimeWarning,
        stacklevel=1,
    )
    return False


def supports_mosaic(gpus: Sequence[Any], default: Any) -> bool:
    """Whether Mosaic suits all of `gpus`. It generates code for the `default` device's card."""
    cards = {(each.device_kind, getattr(each, "compute_capability", "")) for each in gpus}
    if os.environ.get(MOSAIC_SETTING) == "0" or len(cards) != 1 or default not in gpus:
        return False
    ((_, capability),) = cards
    known = _OLDEST_TOOLKITS if jax.__version_info__ >= _ANY_CARD_FROM else [_HOPPER]
    runtime = re.search(r"cuda (\d+)\d{3}\b", default.client.platform_version)
    return capability in known and bool(runtime and _toolkit_suits(capability, int(runtime[1])))
