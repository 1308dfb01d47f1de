"""Private search against a server in another process, until the budget runs out.

The records are the handwritten digits of Alpaydin and Kaynak (1998), as bundled with
scikit-learn. The server learns how many queries were asked, and nothing of them or their results.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import splinterjax as sj

BUDGET = 3
COMMAND = [sys.executable, "-m", "splinterjax"]

images, digits = load_digits(return_X_y=True)
queries, records = np.split(images, [BUDGET + 1])

with tempfile.TemporaryDirectory() as folder:
    # The operator's side.
    np.save(Path(folder, "records.npy"), records)
    create = [*COMMAND, "token", "create", "ada", "--state", "state"]
    token = subprocess.check_output(create, cwd=folder, text=True)
    serve = f"serve records.npy --metric cosine --budget {BUDGET} --state state --port 0".split()
    process = subprocess.Popen([*COMMAND, *serve], cwd=folder, stdout=subprocess.PIPE, text=True)
    try:
        url = process.stdout.readline().removeprefix("Ready at ").strip()

        # The client's side.
        server = sj.connect(url, token=token)
        for query in queries[:BUDGET]:
            (index,), _ = sj.nearest(sj.secret_key(), query, server, k=1)
            assert index == np.argmax(records @ query / np.linalg.norm(records, axis=1))
            digit = digits[len(queries) + index]
            print(f"Record {index}, a {digit}, is nearest. Queries left: {server.remaining()}")
        try:
            sj.nearest(sj.secret_key(), queries[BUDGET], server, k=1)
        except PermissionError as refusal:
            print(refusal)
        else:
            raise AssertionError("The budget was overspent.")
    finally:
        process.terminate()
        process.communicate()
