"""The product as a user gets it: installed, and away from the checkout."""

import shutil
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.harness import ROOT, need, need_program, run

pytestmark = pytest.mark.full


@pytest.fixture
def clone(tmp_path):
    """A repository of the files as they are now, committed or not."""
    git = need_program("git")
    listed = run(git, "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    need(listed.returncode == 0, "a git checkout")
    clone = tmp_path / "clone"
    for name in listed.stdout.splitlines():
        if (ROOT / name).exists():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, clone / name, follow_symlinks=False)
    author = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "all"]):
        assert run(git, *words, cwd=clone).returncode == 0
    return clone


def install(source, base):
    """Installs into a new environment that shares our dependencies, which saves fetching torch."""
    venv.create(base, symlinks=True)
    site = base / sysconfig.get_path("purelib", vars={"base": base})
    pip = [sys.executable, "-m", "pip", "--python", base / "bin" / "python"]
    done = run(*pip, "install", "--no-deps", source)
    assert done.returncode == 0, done.stderr
    (site / "shared.pth").write_text(sysconfig.get_path("purelib"))
    return site


def files(site):
    paths = (site / "elasticd").rglob("*")
    return {str(p.relative_to(site)) for p in paths if p.is_file() and p.suffix != ".pyc"}


def test_the_wheel_and_a_git_url_install_the_same_and_the_demo_runs(clone, tmp_path):
    built = run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", clone)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("dist/*.whl")
    tops = {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {top for top in tops if not top.endswith(".dist-info")} == {"elasticd"}
    from_git = install(f"git+file://{clone}", tmp_path / "git")
    assert files(install(wheel, tmp_path / "wheel")) == files(from_git)
    shutil.rmtree(clone)
    assert {"elasticd/ctl/views/report.html", "elasticd/systemd/elasticd@.service"} <= files(
        from_git
    )
    where = run(
        tmp_path / "wheel/bin/python", "-c", "import elasticd; print(elasticd)", cwd=tmp_path
    )
    assert str(tmp_path / "wheel") in where.stdout
    demo = run(tmp_path / "wheel/bin/elasticd", "demo", cwd=tmp_path)
    assert demo.returncode == 0, demo.stdout + demo.stderr
    assert "ok     the job went from 3 nodes to 2 and back" in demo.stdout
