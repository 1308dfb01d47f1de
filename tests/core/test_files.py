import errno
import resource

import numpy as np
import pytest

from splinterjax.core.files import atomically, read_tensors, write_tensors


def test_a_failed_write_names_the_file_and_leaves_the_old_one(tmp_path):
    path = tmp_path / "kept.safetensors"
    write_tensors(path, "old", {"x": np.zeros(1)})
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, usual[1]))
    try:
        with pytest.raises(OSError, match=r"kept\.safetensors'$") as failure:
            write_tensors(path, "new", {"x": np.zeros(1000)})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert failure.value.errno == errno.EFBIG
    assert (read_tensors(path)[0], list(tmp_path.iterdir())) == ("old", [path])


def test_a_private_file_stays_private_and_a_link_stays_a_link(tmp_path):
    (tmp_path / "file").touch(0o600)
    (tmp_path / "link").symlink_to("file")
    with atomically(tmp_path / "link") as partial:
        partial.write_text("new")
    assert (tmp_path / "file").read_text() == "new"
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
    (tmp_path / "file").chmod(0o644)
    write_tensors(tmp_path / "file", "secret", {}, private=True)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600
