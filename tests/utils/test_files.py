import sys
from pathlib import Path

import pytest

from specdec_lab.utils import files
from specdec_lab.utils.files import can_write, write_atomically


def test_writing_is_tried_and_leaves_nothing(tmp_path):
    assert can_write(tmp_path / "new" / "r.json")
    assert not can_write(tmp_path / ("r" * 300))
    assert not can_write(Path(__file__) / "r.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has drives and reserved signs")
@pytest.mark.parametrize("name", ["why?.json", "B:/r.json"])
def test_what_windows_cannot_write(name, tmp_path):
    assert not can_write(tmp_path / name)


def test_a_file_is_replaced_once_its_reader_has_closed_it(tmp_path, monkeypatch):
    path = tmp_path / "r.json"
    write_atomically(path, "old")
    replace = Path.replace

    def as_on_windows(source, target):
        if not reader.closed:
            raise PermissionError
        return replace(source, target)

    if sys.platform != "win32":
        monkeypatch.setattr(Path, "replace", as_on_windows)
    with path.open("rb") as reader:
        monkeypatch.setattr(files, "sleep", lambda _: None)
        with pytest.raises(PermissionError):
            write_atomically(path, "lost")
        assert list(tmp_path.iterdir()) == [path]
        monkeypatch.setattr(files, "sleep", lambda _: reader.close())
        write_atomically(path, "new")
    assert path.read_bytes() == b"new"
