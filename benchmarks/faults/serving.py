"""Running `splinterjax serve` as a process of its own, on a free loopback port."""

import contextlib
import http.client
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil

from splinterjax.service.server.state import State

COMMAND = [sys.executable, "-m", "splinterjax"]


class Running(NamedTuple):
    url: str
    state: State
    process: subprocess.Popen
    log: Path

    def post(self, token, body, **headers):
        """The status and body that answer `body`, with none of the client's checks or retries."""
        address = urlsplit(self.url).netloc
        with contextlib.closing(http.client.HTTPConnection(address, timeout=60)) as connection:
            headers["Authorization"] = f"Bearer {token}"
            connection.request("POST", "/v1/respond", body, headers)
            response = connection.getresponse()
            return response.status, response.read()

    def resident(self):
        """The bytes of memory that the process holds."""
        return psutil.Process(self.process.pid).memory_info().rss

    def spent(self, token, account="queries"):
        return self.state.account(self.state.find_token(token), account).spent


@contextlib.contextmanager
def running(folder, *arguments, port=0, prefix=()):
    """A ready server whose state and log are in `folder`. `prefix` starts its command."""
    state, log = Path(folder, "state"), Path(folder, "log.txt")
    command = [
        *prefix,
        *COMMAND,
        "serve",
        *map(str, [*arguments, "--state", state, "--port", port]),
    ]
    with (
        log.open("a") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            ready = process.stdout.readline()
            assert ready.startswith("Ready at "), log.read_text()
            yield Running(ready.split()[-1], State(state), process, log)
        finally:
            process.terminate()
