"""What Ray's packager makes of offbeat's `runtime_env`, and how an actor finds the copy. No cluster is started."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
from ray._private.runtime_env.packaging import create_package

from offbeat import InputError
from offbeat.envs.sources import make_env_source
from offbeat.sampling.shipping import MAX_UPLOAD_BYTES, find_user_code

CODE = {"sim.py", "parts/wheel.py", "runs/plot.py"}
DATA = {"track.csv", "maps/a [1].bin", "parts/LICENCE", "runs/x1/notes.txt"}
EXCLUDED = {
    ".env",
    ".git/config",
    "parts/.token",
    "parts/__pycache__/wheel.pyc",
    "my env/pyvenv.cfg",
    "my env/lib/site.py",
    "runs/x[1]/metrics.jsonl",
    "runs/x*/metrics.jsonl",
}


@pytest.fixture
def project():
    folder = Path("project").resolve()
    for name in CODE | DATA | EXCLUDED:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"# {name}")
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to(folder)
    return folder


def user_code(env):
    return find_user_code(make_env_source(env), encoder=None)


def packaged_files(runtime_env):
    archive = Path("package.zip").resolve()
    create_package(runtime_env["working_dir"], archive, include_gitignore=False, excludes=runtime_env["excludes"])
    with zipfile.ZipFile(archive) as package:
        return {name for name in package.namelist() if not name.endswith("/")}


def test_code_and_data_are_sent_but_not_hidden_files_virtual_environments_or_runs(project):
    with pytest.warns(UserWarning, match="Sending 7 files from .*project to the cluster"):
        assert packaged_files(user_code("project/sim.py:Sim").runtime_env()) == CODE | DATA


def test_a_home_folder_sends_only_python_files(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project))
    with pytest.warns(UserWarning, match=r"Sending 3 files \(.py only\)"):
        assert packaged_files(user_code("project/sim.py:Sim").runtime_env()) == CODE


def test_an_installed_environment_sends_nothing():
    assert user_code("CartPole-v1").runtime_env() is None


def test_a_folder_over_the_limit_is_refused(project):
    os.truncate(project / "track.csv", MAX_UPLOAD_BYTES)
    with pytest.raises(InputError, match=r"limit is 512 MiB.* the largest file is .*track.csv"):
        user_code("project/sim.py:Sim").runtime_env()


def test_an_actor_takes_the_uploaded_copy_and_not_a_namesake(project, monkeypatch):
    code, source = user_code("project/parts/wheel.py:Sim"), make_env_source("project/parts/wheel.py:Sim")
    upload = project.rename(project.with_name("upload"))
    (upload / "wheel.py").write_text("# another simulator")
    monkeypatch.setenv("PYTHONPATH", str(upload))
    assert code.on_this_node(is_uploaded=True).relocate(source).target == f"{upload}/parts/wheel.py:Sim"

    shutil.rmtree(upload / "parts")
    with pytest.raises(InputError, match=r"no copy of .*wheel.py.* pass runtime_env=\{'working_dir'"):
        code.on_this_node(is_uploaded=True).relocate(source)
