"""`query` and `serve` are killed, or find their disk full, at random moments. It needs Linux.

Each job has a token whose budget allows exactly that job, and is run again until it succeeds.
"""

import argparse
import json
import os
import resource
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np

from benchmarks.faults.serving import COMMAND, running

QUERIES, K = 40, 2
FAULTS = ["kill query", "fill query's disk", "kill serve", "fill serve's disk"]


def allow_files(process, size):
    """Every write past `size` bytes then fails, as it does on a full disk."""
    with suppress(ProcessLookupError):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.faults.queries", description=__doc__
    )
    parser.add_argument("--jobs", type=int, default=8)
    jobs, rng, counts = parser.parse_args().jobs, np.random.default_rng(0), Counter()
    records, queries = rng.normal(size=(100, 16)), rng.normal(size=(QUERIES, 16))
    best = np.argsort(-queries @ records.T)[:, :K]
    with ExitStack() as stack:
        os.chdir(folder := stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["XDG_STATE_HOME"] = folder
        np.save("records.npy", records)
        np.save("queries.npy", queries)
        Path("items.txt").write_text("".join(f"item {number}\n" for number in range(100)))
        serve = folder, "records.npy", "--items", "items.txt", "--passes", 1, "--max-batch", 1
        serve += "--budget", QUERIES, "--item-budget", K * QUERIES
        server = stack.enter_context(running(*serve))
        port = urlsplit(server.url).port
        line = f"query nearest {server.url} queries.npy -k {K} --fetch -o out.json"

        for job in range(jobs):
            os.environ["SPLINTERJAX_TOKEN"] = token = server.state.create_token(f"job{job}")
            (output := Path("out.json")).unlink(missing_ok=True)
            moments = iter(np.sort(rng.integers(1, (1 + K) * QUERIES, size=3)))
            while not output.exists():
                client = subprocess.Popen([*COMMAND, *line.split()], stderr=subprocess.PIPE)
                fault = (moment := next(moments, None)) and FAULTS[counts.total() % len(FAULTS)]
                while fault and client.poll() is None:
                    time.sleep(rng.uniform(0, 0.01))
                    if server.spent(token) + server.spent(token, "items") >= moment:
                        break
                counts.update([fault] if fault else [])
                victim = server.process if "serve" in (fault or "") else client
                if fault and fault.startswith("kill"):
                    victim.kill()
                elif fault:
                    allow_files(victim, 0)
                if fault == "kill serve":
                    victim.wait()
                    server = stack.enter_context(running(*serve, port=port))
                errors = client.communicate()[1].decode()
                allow_files(server.process, resource.RLIM_INFINITY)
                assert "Traceback" not in errors, errors
                assert fault or client.returncode == 0, errors
            result = json.loads(output.read_text())
            assert result["index"] == best.tolist()
            assert result["item"] == [[f"item {index}" for index in row] for row in best]
            assert (server.spent(token), server.spent(token, "items")) == (QUERIES, K * QUERIES)
    print(f"{jobs} jobs were right and paid once, after these faults: {dict(counts)}")


if __name__ == "__main__":
    main()
