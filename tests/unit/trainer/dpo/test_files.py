"""Copies of files in --local_cache_dir."""

import os

import pytest

from elasticd.trainer.dpo import files
from elasticd.trainer.dpo.errors import InputError


def test_local_copies_are_private_and_an_open_directory_is_not_trusted(tmp_path):
    (source := tmp_path / "weights").write_text("ours")
    copy = files.copy_to_local_cache(source, tmp_path)
    private = copy.parent.parent
    assert (copy.read_text(), private.stat().st_mode & 0o777) == ("ours", 0o700)
    private.chmod(0o777)
    with pytest.raises(InputError, match="is not your private directory"):
        files.copy_to_local_cache(source, tmp_path)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change the owner of a directory")
@pytest.mark.parametrize("other_users", [".", "elasticd-0"])
def test_another_users_directory_for_local_copies_is_refused(tmp_path, other_users):
    (source := tmp_path / "weights").write_text("ours")
    files.copy_to_local_cache(source, tmp_path / "local")
    os.chown(tmp_path / "local" / other_users, 12345, 12345)
    with pytest.raises(InputError, match="give --local_cache_dir a directory of your own"):
        files.copy_to_local_cache(source, tmp_path / "local")
