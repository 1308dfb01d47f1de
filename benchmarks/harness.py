"""Timing the product beside its peers, in one process and on one input."""

import dataclasses
import importlib
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import jax

from splinterjax.published.compare import report

# A peer's threads can spin for this long after a large job, and would slow whatever is timed next.
_SETTLE = 0.15
HEADER = ["Work", "Ours", "First call", "Peer", "Peer's time", "Ratio", "Note"]


@dataclasses.dataclass
class Row:
    """One comparison. Times are in seconds."""

    work: str
    ours: float
    first_call: float | None = None
    peer: str = ""
    peer_time: float | None = None
    note: str = ""

    @property
    def ratio(self):
        return None if self.peer_time is None else self.peer_time / self.ours


def timed(call):
    """The finished result of `call()`, and the seconds that it took."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def race(work, ours, peers=None, *, agree=None, note="", seconds=2.0):
    """Time `ours` against the fastest of `peers`, a dict from names to calls.

    The first call of each is a warm-up, and `agree(our_result, peer_result)` must accept those
    results. The calls then alternate for about `seconds`, at least three times each.
    """
    peers = peers or {}
    result, first_call = timed(ours)
    for peer in peers.values():
        peer_result, _ = timed(peer)
        if agree:
            agree(result, peer_result)
    calls = {None: ours, **peers}
    times = {name: [] for name in calls}
    deadline = time.perf_counter() + seconds
    while len(times[None]) < 3 or time.perf_counter() < deadline:
        for name, call in calls.items():
            times[name].append(timed(call)[1])
            if times[name][-1] > _SETTLE and peers:
                time.sleep(_SETTLE)
    medians = {name: statistics.median(values) for name, values in times.items()}
    best = min(peers, key=medians.get, default="")
    return Row(work, medians[None], first_call, best, medians.get(best), note)


def environment():
    """The hardware and package versions, to keep beside any figure."""
    peers = "scikit-learn", "gmmx", "dcor", "tenseal", "openmined.psi", "xgboost", "xgboost-cpu"
    return report.environment(*peers)


def duration(seconds):
    """Three significant digits, in a readable unit."""
    if seconds is None:
        return ""
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{float(f'{seconds / size:.3g}'):g} {unit}"
    return f"{float(f'{seconds * 1e6:.3g}'):g} µs"


def cells(row):
    ratio = "" if row.ratio is None else f"{float(f'{row.ratio:.3g}'):g}×"
    times = [duration(row.ours), duration(row.first_call), row.peer, duration(row.peer_time)]
    return [row.work, *times, ratio, row.note]


def print_cells(line):
    print("|", " | ".join(line), "|", flush=True)


def in_own_process(function, *arguments):
    """So that no measurement inherits another's programs, memory or threads."""
    # Or a peer's BLAS threads spin for a tenth of a second after each call, and slow our next.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def run_subject(subject, options):
    """Print one subject's rows as they come, and return them."""
    rows = []
    for row in importlib.import_module(f"benchmarks.speed.{subject}").rows(options):
        print_cells(cells(row))
        rows.append({"subject": subject, **dataclasses.asdict(row)})
    return rows
