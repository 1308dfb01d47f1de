import hashlib
import zipfile

import pytest

from benchmarks.paper.data import Source, load

CONTENT = b"1,2,A\r\n3,4,B\r\n"
SOURCE = Source("a+set.zip", {"a_set.txt": hashlib.sha256(CONTENT).hexdigest()})


def mirror_of(folder, name, content):
    with zipfile.ZipFile(folder / SOURCE.archive, "w") as archive:
        archive.writestr(name, content)
    return folder.as_uri()


def test_a_download_is_kept_and_checked_on_every_use(tmp_path):
    mirror, folder = mirror_of(tmp_path, "inner/a set.txt", CONTENT), tmp_path / "data"
    rows, labels = load(SOURCE, folder, mirror)
    assert (rows.tolist(), labels.tolist()) == ([[1, 2], [3, 4]], ["a", "b"])
    (folder / "a_set.txt").write_bytes(CONTENT[:-1])
    with pytest.raises(ValueError, match="SHA-256"):
        load(SOURCE, folder, mirror)


@pytest.mark.parametrize(("name", "message"), [("a_set.txt", "SHA-256"), ("other.txt", "lacks")])
def test_a_wrong_download_is_not_saved(tmp_path, name, message):
    with pytest.raises(ValueError, match=message):
        load(SOURCE, tmp_path / "data", mirror_of(tmp_path, name, b"1,2,C"))
    assert not (tmp_path / "data").exists()
