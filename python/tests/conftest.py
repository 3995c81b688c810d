import os
import signal
import subprocess
import sys
import textwrap

import pytest

PATIENCE_SECONDS = 120


@pytest.fixture(autouse=True)
def alone(monkeypatch, tmp_path):
    """Each test runs in an empty folder, outside any launcher's job, and fails rather than hang."""
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    # A background job starts with SIGINT ignored, and then Python never sees Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: pytest.fail("the test hangs"))
    signal.alarm(3 * PATIENCE_SECONDS)
    yield
    signal.alarm(0)


@pytest.fixture
def python():
    """Gives the output of a new interpreter, run on a script's text or on arguments."""

    def run(*arguments, script=None, **environment):
        command = [sys.executable, *(["-c", textwrap.dedent(script)] if script else arguments)]
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            env=os.environ | environment,
            timeout=PATIENCE_SECONDS,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run
