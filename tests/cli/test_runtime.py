import os
import subprocess
import sys

PROGRAM = """
from splinterjax.cli.app import _start
_start("demo")
import os, jax
print(jax.jit(lambda x: x + 1)(1), os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"])
"""


def test_the_cache_heals_and_is_not_used_if_others_can_write_it(tmp_path):
    def run():
        settings = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
        done = subprocess.run([sys.executable, "-c", PROGRAM], env=settings, capture_output=True)
        assert done.stdout.split() == [b"2", b"false"]
        return done.stderr.decode()

    run()
    [entry] = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:100])
    assert (run(), entry.stat().st_size > 100) == ("", True)
    entry.unlink()
    tmp_path.chmod(0o777)
    assert ("others can write" in run(), entry.exists()) == (True, False)
