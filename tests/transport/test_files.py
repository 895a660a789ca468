import pytest

from kungfu.transport.files import atomic_write


def test_a_write_that_fails_leaves_the_old_file_and_no_other(tmp_path):
    (path := tmp_path / "results").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_a_link_is_written_through_and_the_longest_name_works(tmp_path):
    target, link = tmp_path / ("\N{PANDA FACE}" * 63), tmp_path / "link"
    link.symlink_to(target)
    with atomic_write(link) as file:
        file.write(b"new")
    assert link.is_symlink() and target.read_text() == "new"
