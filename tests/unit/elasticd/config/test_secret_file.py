"""Creating, finding and checking the secret file."""

import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from elasticd.cli import dispatch
from elasticd.config import secret_file, toml_file
from elasticd.config.flags import parse_flags
from elasticd.config.job import build_config
from elasticd.errors import UsageError
from tests.harness import run, small_disk


def rendezvous(*flags):
    return build_config(parse_flags([*map(str, flags), __file__], {}), {}).job.rendezvous


def secret(*flags):
    return secret_file.with_secret(rendezvous("--nnodes", 2, *flags)).secret


def test_nodes_that_start_at_once_in_a_shared_home_get_one_private_secret():
    spec, start = rendezvous("--nnodes", 2), threading.Barrier(16)

    def join(_):
        start.wait()
        return secret_file.with_secret(spec).secret

    with ThreadPoolExecutor(16) as pool:
        (common,) = set(pool.map(join, range(16)))
    path = secret_file.user_secret_path()
    assert (len(common), os.listdir(path.parent)) == (64, ["secret"])
    assert [stat.S_IMODE(one.stat().st_mode) for one in (path, path.parent)] == [0o600, 0o700]


def test_the_secret_does_not_appear_in_a_repr():
    spec = secret_file.with_secret(rendezvous("--nnodes", 2))
    assert "secret_file=" in repr(spec) and spec.secret.decode() not in repr(spec)


def test_no_secret_is_made_where_none_is_used():
    assert secret("--insecure") == secret_file.with_secret(rendezvous()).secret == b""
    assert dispatch.main(["run", "--nnodes", "2", "--dry-run", __file__]) == 0
    assert not secret_file.user_secret_path().exists()


def test_without_a_usable_home_the_secret_is_in_a_private_temporary_directory(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CONFIG_HOME", "/dev/null/config")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert secret() == secret() == next(tmp_path.glob("elasticd-*/secret")).read_bytes().strip()
    monkeypatch.setattr("tempfile.tempdir", "/dev/null/tmp")
    with pytest.raises(UsageError, match=r"cannot create the secret.*--secret-file.*--insecure"):
        secret()


@pytest.mark.parametrize("mode", [0o644, 0o640, 0o602])
def test_a_secret_that_others_can_use_is_refused_with_the_fix(mode, capsys):
    secret()
    secret_file.user_secret_path().chmod(mode)
    fix = f"chmod 600 {secret_file.user_secret_path()}"
    with pytest.raises(UsageError, match=fix):
        secret()
    assert dispatch.main(["run", "--nnodes", "2", "--dry-run", __file__]) == 2
    assert fix in capsys.readouterr().err


def test_a_secret_on_a_read_only_volume_may_be_readable_by_its_group(tmp_path):
    with small_disk(tmp_path / "volume", "64k") as volume:
        for name, mode in {"group": 0o440, "default": 0o644}.items():
            (volume / name).write_text("x" * 16)
            (volume / name).chmod(mode)
        run("mount", "-o", "remount,ro", volume)
        assert secret("--secret-file", volume / "group") == b"x" * 16
        with pytest.raises(UsageError, match="defaultMode"):
            secret("--secret-file", volume / "default")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--secret-file", "/nowhere"], "--secret-file: cannot read /nowhere"),
        (["--secret-file", "/dev/null"], "16 bytes or more"),
        (["--secret-file", "a", "--insecure"], "exclude each other"),
    ],
)
def test_a_bad_secret_file_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        secret(*flags)


def test_a_service_takes_the_secret_beside_its_config(tmp_path):
    config, pair = tmp_path / "a.toml", '[rendezvous]\nendpoints = ["localhost"]\nnnodes = 2\n'
    secret_file.create(installed := tmp_path / "elasticd.secret")
    config.write_text(pair)
    assert toml_file.load_and_check_secret(config, {}).job.rendezvous.secret_file == installed
    installed.chmod(0o644)
    with pytest.raises(UsageError, match=r"rendezvous\.secret_file: other users have access"):
        toml_file.load_and_check_secret(config, {})
    config.write_text(pair + "insecure = true")
    assert toml_file.load_and_check_secret(config, {}).job.rendezvous.insecure


def test_an_etcd_password_needs_tls_or_an_explicit_choice(tmp_path):
    secret_file.create(password := tmp_path / "password")
    etcd = ["--nnodes", 2, "--rdzv-backend", "etcd", "--rdzv-conf"]
    login = f"user=me,password_file={password}"
    with pytest.raises(UsageError, match=r"unencrypted.*https://"):
        rendezvous(*etcd, login)
    assert rendezvous(*etcd, login, "--rdzv-endpoint", "https://localhost").etcd.tls
    assert rendezvous(*etcd, f"{login},protocol=http").etcd.password
    password.chmod(0o644)
    with pytest.raises(UsageError, match="chmod 600"):
        rendezvous(*etcd, f"{login},protocol=https")
