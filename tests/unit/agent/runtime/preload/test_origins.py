"""Which modules are libraries, in the layouts that installers and checkouts have."""

import pytest

from elasticd.agent.runtime.preload import origins
from elasticd.agent.runtime.script import ScriptRunner

PREFIX = "lib/python3.11/site-packages"
# Each case is the entry of `sys.path` that holds the package `yaml`, and the files beside it.
LIBRARIES = {
    "EasyBuild": (f"software/PyYAML/6.0-GCCcore-12.3.0/{PREFIX}", {}),
    "Spack": (f"opt/spack/py-pyyaml-6.0-abcdefg/{PREFIX}", {}),
    "Nix": (f"nix/store/abcdefg-python3.11-pyyaml-6.0/{PREFIX}", {}),
    "Debian": ("usr/lib/python3/dist-packages", {}),
    "an egg": ("eggs/PyYAML-6.0-py3.11.egg", {}),
    "pip --target": ("target", {"PyYAML-6.0.dist-info/RECORD": "yaml/__init__.py,,\n"}),
    "no RECORD": ("target", {"PyYAML-6.0.dist-info/top_level.txt": "_yaml\nyaml\n"}),
    "setup.py --home": ("lib/python", {"PyYAML-6.0-py3.11.egg-info/top_level.txt": "yaml\n"}),
    "distutils": ("lib/python", {"yaml-6.0-py3.11.egg-info": "Name: yaml\n"}),
}
CHECKOUTS = {
    "plain": ("git", {}),
    "built in place": ("git", {"PyYAML.egg-info/top_level.txt": "yaml\n"}),
    "beside a library": ("git", {"other-1.0.dist-info/RECORD": "other/__init__.py,,\n"}),
    "editable": (
        "git",
        {"yaml-1.dist-info/RECORD": "yaml.pth,,\n", "yaml-1.dist-info/top_level.txt": "yaml\n"},
    ),
}


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def is_job_code(directory, name, file, command=("train.py",)):
    return origins.is_job_code(name, str(directory / file), ScriptRunner(list(command)))


@pytest.mark.parametrize("case", LIBRARIES | CHECKOUTS)
def test_installed_packages_are_libraries_and_checkouts_are_not(tmp_path, case):
    entry, files = (LIBRARIES | CHECKOUTS)[case]
    write(tmp_path / entry, files)
    for name, file in [("yaml", "yaml/__init__.py"), ("yaml.loader", "yaml/loader.py")]:
        assert is_job_code(tmp_path / entry, name, file) == (case in CHECKOUTS)


@pytest.mark.parametrize(("link", "target"), [("current", PREFIX), ("site-packages", "bindings")])
def test_a_link_to_or_named_site_packages_holds_libraries(tmp_path, link, target):
    (tmp_path / target).mkdir(parents=True)
    (tmp_path / link).symlink_to(tmp_path / target)
    assert not is_job_code(tmp_path / link, "module", "module.py")


def test_the_package_of_the_main_module_is_the_jobs_code_unless_it_is_trl(tmp_path):
    site = tmp_path / PREFIX
    write(site, {"trl-1.0.dist-info/RECORD": "", "ours-1.0.dist-info/RECORD": ""})
    assert is_job_code(site, "ours.paths", "ours/paths.py", ["-m", "ours.train"])
    assert not is_job_code(site, "trl.trainer", "trl/trainer.py", ["-m", "trl.sft"])
    assert is_job_code(tmp_path / "git", "trl.trainer", "trl/trainer.py", ["-m", "trl.sft"])
    assert is_job_code(site, "trl.sft", "trl/sft.py", ["-m", "trl.sft"])
    assert is_job_code(site, "trl.cli.__main__", "trl/cli/__main__.py", ["-m", "trl.cli"])
