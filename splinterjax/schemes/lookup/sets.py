"""A set as the entries of a table: buckets of fingerprints under the oblivious PRF."""

import numpy as np

# A stranger matches one of a bucket's fingerprints with chance at most 1024 / 2^40 = 9.3e-10.
FINGERPRINT_BYTES = 5
MEAN_BUCKET = 1024

_OUTPUT = np.dtype([("bucket", "<u8"), ("fingerprint", f"S{FINGERPRINT_BYTES}"), ("rest", "V51")])


def locate(outputs: list[bytes], buckets: int) -> tuple[np.ndarray, np.ndarray]:
    """The bucket and the fingerprint of each of the PRF's outputs."""
    fields = np.frombuffer(b"".join(outputs), _OUTPUT)
    return (fields["bucket"] % buckets).astype(np.int64), fields["fingerprint"]
