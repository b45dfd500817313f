import gc
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
from helpers import SMALL
from hypothesis import settings

import offbeat
from offbeat.cli import main

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests already run on every core
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.register_profile("fuzzing", deadline=None, max_examples=1000, database=None)
settings.load_profile("seeded")

# Under nohup or in the background these come ignored, and every process that a test starts would inherit that.
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    """Otherwise a twentieth of the time goes on searching the imported libraries for garbage."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def as_a_new_user(tmp_path_factory):
    """Which runs are trusted is kept in the user's data folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("user-data")))
        patch.delenv("OFFBEAT_TRUST", raising=False)
        yield


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def cli(capfd):
    """Run the command line in this process."""

    def run(*words):
        capfd.readouterr()
        status = main([str(word) for word in words])
        out, err = capfd.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return run


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """It has one checkpoint, however long the kernels take to compile."""
    out = tmp_path_factory.mktemp("run")
    return offbeat.train("CartPole-v1", out=out, steps=640, checkpoint_seconds=3600, **SMALL).run


@pytest.fixture
def run(finished_run, tmp_path):
    """A short CartPole run that the test may change."""
    return shutil.copytree(finished_run, tmp_path / "run")


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture
def visit(browser):
    """Open a file in the browser. It must load nothing else and log no error."""
    page, complaints = browser.new_page(), []
    page.on("console", lambda message: complaints.append(message.text))
    page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))

    def open_file(path):
        page.goto(path.resolve().as_uri())
        return page

    yield open_file
    page.close()
    assert complaints == []
