import pytest

from petalgate_common.errors import StartupError
from petalgate_common.files import atomic_path, write_private


@pytest.fixture
def path(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder/file"


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def test_a_reader_sees_the_old_file_until_the_new_one_is_complete(path):
    path.write_text("old")
    with atomic_path(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert contents(path.parent) == {"file": "new"}


def test_a_writer_that_fails_leaves_only_the_old_file(path):
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_path(path) as temporary:
        temporary.write_text("ne")
        raise KeyboardInterrupt
    assert contents(path.parent) == {"file": "old"}


@pytest.mark.parametrize(("replace", "kept"), [(True, "last"), (False, "first")])
def test_of_two_writers_at_once_the_first_to_finish_wins_only_without_replace(path, replace, kept):
    with atomic_path(path, replace=replace) as last, atomic_path(path, replace=replace) as first:
        last.write_text("last")
        first.write_text("first")
    assert contents(path.parent) == {"file": kept}


def test_a_private_file_and_its_new_folder_are_for_the_owner_only(tmp_path):
    write_private(path := tmp_path / "new/file", "é")
    assert path.read_bytes() == "é".encode()
    assert [each.stat().st_mode & 0o777 for each in (path, path.parent)] == [0o600, 0o700]


def test_a_write_that_fails_names_the_file(path):
    path.mkdir()
    with pytest.raises(StartupError, match=f"cannot write {path}: Is a directory"):
        write_private(path, "text")
    assert list(path.parent.iterdir()) == [path]
