"""A scheduler and executors as processes on this machine, for the cluster's benchmark and tests."""

import re
import shutil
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


class Network:
    """Hosts that are network namespaces, on a bridge in one more. None of them reaches further."""

    HUB = "10.0.0.1"

    def __init__(self) -> None:
        self.holders: list[Server] = []
        self.hub = self._namespace(["unshare", "--map-root-user"])
        bridge = "link add name br0 type bridge", f"addr add {self.HUB}/24 dev br0"
        self._ip(self.hub, *bridge, "link set br0 up")

    @staticmethod
    def is_possible() -> bool:
        probe = ["unshare", "--map-root-user", "--net", "ip", "link", "add", "name", "br0"]
        has_tools = all(map(shutil.which, ["unshare", "nsenter", "ip"]))
        return has_tools and not subprocess.run([*probe, "type", "bridge"], check=False).returncode

    def _namespace(self, unshare: Sequence[object]) -> list[object]:
        """Gives what runs a command in it."""
        holder = Server([*unshare, "--net", "sh", "-c", "echo ready; exec sleep 3600"])
        self.holders.append(holder)
        holder.wait_for("ready")
        enter = [shutil.which("nsenter"), "--user", "--net", "--preserve-credentials"]
        return [*enter, "--target", holder.process.pid]

    def _ip(self, host: Sequence[object], *commands: str) -> None:
        script = "\n".join([*commands, "link set lo up"])
        subprocess.run([*map(str, host), "ip", "-batch", "-"], input=script, text=True, check=True)

    def add_host(self) -> tuple[list[object], str]:
        """What runs a command on a new host, and its address."""
        host, number = self._namespace([*self.hub, "unshare"]), len(self.holders)
        link = f"link add name v{number} type veth peer name eth0 netns {host[-1]}"
        self._ip(self.hub, link, f"link set v{number} master br0 up")
        self._ip(host, f"addr add 10.0.0.{number}/24 dev eth0", "link set eth0 up")
        return host, f"10.0.0.{number}"

    def close(self) -> None:
        for holder in self.holders:
            holder.stop()


class Cluster:
    """On loopback, or with the scheduler on a network's hub and a host for each executor."""

    def __init__(
        self,
        program: object,
        env: Mapping[str, str] | None = None,
        network: Network | None = None,
    ) -> None:
        self.program, self.env, self.network = program, env, network
        self.spill = tempfile.TemporaryDirectory(dir=Path(str(program)).parent)
        hub, host = (network.hub, network.HUB) if network else ([], "127.0.0.1")
        listen = ["--listen", f"{host}:0", "--executor-timeout", "4"]
        self.scheduler = Server([*hub, program, "cluster", "scheduler", *listen], env)
        self.address = self.scheduler.wait_for(r"listens on (\S+)")[1]
        self.executors: list[Server] = []

    def add(self, count: int, *flags: object, wrapper: Sequence[object] = ()) -> "Cluster":
        for _ in range(count):
            host, address = self.network.add_host() if self.network else ([], "127.0.0.1")
            command = [*host, *wrapper, self.program, "cluster", "executor", *flags]
            command += ["--scheduler", self.address, "--listen", f"{address}:0"]
            self.executors.append(Server([*command, "--spill-dir", self.spill.name], self.env))
        for executor in self.executors:
            executor.wait_for("joins")
        return self

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        for server in [*self.executors, self.scheduler]:
            server.stop()
        self.spill.cleanup()
