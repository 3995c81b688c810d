"""A scheduler and executors as processes on loopback, for the cluster's benchmark and tests."""

import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path


class Server:
    """A process whose messages are kept in a file."""

    def __init__(self, command: Sequence[object], env: Mapping[str, str] | None = None) -> None:
        self.log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        words = list(map(str, command))
        self.process = subprocess.Popen(words, stdout=self.log, stderr=self.log, env=env, cwd="/")

    def said(self) -> str:
        return Path(self.log.name).read_text()

    def wait_for(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + 120
        while not (found := re.search(pattern, self.said())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not say {pattern!r}:\n{self.said()}")
            time.sleep(0.01)
        return found

    def tasks(self) -> int:
        return len(re.findall(r"task \d+ of \d+, \S+ s: wrote", self.said()))

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) / 1024

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()


class Cluster:
    def __init__(self, program: object, env: Mapping[str, str] | None = None) -> None:
        self.program, self.env = program, env
        self.spill = tempfile.TemporaryDirectory(dir=Path(str(program)).parent)
        listen = ["--listen", "127.0.0.1:0", "--executor-timeout", "4"]
        self.scheduler = Server([program, "cluster", "scheduler", *listen], env)
        self.address = self.scheduler.wait_for(r"listens on (\S+)")[1]
        self.executors: list[Server] = []

    def add(self, count: int, *flags: object, wrapper: Sequence[object] = ()) -> "Cluster":
        command = [*wrapper, self.program, "cluster", "executor", "--scheduler", self.address]
        command += ["--spill-dir", self.spill.name, *flags]
        self.executors += [Server(command, self.env) for _ in range(count)]
        for executor in self.executors:
            executor.wait_for("joins")
        return self

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        for server in [*self.executors, self.scheduler]:
            server.stop()
        self.spill.cleanup()
