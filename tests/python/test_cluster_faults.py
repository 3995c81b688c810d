"""Builds that outlast killed executors and passing faults.

Where the system allows it, each executor has a network namespace of its own, and the scheduler, the
client and moto's S3 server share another. Otherwise all are on loopback.
"""

import re
import shlex
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from local_cluster import Cluster, Network, Server
from reading import Reader
from test_cluster import SMALL, SPECS, assert_as_local, fail, prepare, succeed, write_tables

EXECUTOR = ["--threads", 1, "--memory", "160MiB"]
MAKE_BUCKET = """import sys, urllib.request as web
web.build_opener(web.ProxyHandler({})).open(web.Request(sys.argv[1], method='PUT'))"""


class Site:
    def __init__(self, program, folder):
        self.program, self.folder = Path(program).resolve(), folder
        self.network = Network() if Network.is_possible() else None
        hub, host = (self.network.hub, Network.HUB) if self.network else ([], "127.0.0.1")
        self.moto = Server([*hub, sys.executable, "-m", "moto.server", "-H", host, "-p", "0"])
        url = self.moto.wait_for(rf"Running on (http://{host}:\d+)")[1]
        make_bucket = [*map(str, hub), sys.executable, "-c", MAKE_BUCKET, f"{url}/bucket"]
        subprocess.run(make_bucket, check=True)
        self.env = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"}
        self.env |= {"HOME": str(folder), "AWS_ENDPOINT_URL": url}
        self.env["SQL_LOADER_CLUSTER_SECRET"] = "a long secret, with spaces"
        self.on_hub = folder / "loader"
        command = shlex.join(map(str, [*hub, self.program]))
        self.on_hub.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        self.on_hub.chmod(0o755)

    def client(self, name):
        (self.folder / name).mkdir()
        write_tables(self.folder / name)
        return Reader(self.on_hub, self.folder / name, self.env)

    def cluster(self):
        return Cluster(self.program, self.env, self.network)


@pytest.fixture(scope="module")
def site(program, tmp_path_factory):
    site = Site(program, tmp_path_factory.mktemp("site"))
    yield site
    site.moto.stop()
    if site.network:
        site.network.close()


def finished(executor):
    return re.findall(r"stage (\d+), .*task (\d+) of (\d+), .*wrote", executor.said())


def build_with_a_kill_in_each_stage(client, cluster, name):
    """Gives how many executors were killed, and whether a stage that had ended ran again."""
    child, killed_in = prepare(client, SPECS[name], f"s3://bucket/killed/{name}", cluster), [0]
    while child.poll() is None:
        time.sleep(0.005)
        alive = [it for it in cluster.executors if it.process.poll() is None]
        for executor in alive:
            stage = max((int(it[0]) for it in finished(executor)), default=0)
            if stage > killed_in[-1]:
                assert executor.peak_mib() <= 160
                executor.stop()
                killed_in.append(stage)
                cluster.add(1, *EXECUTOR)
    succeed(client, child)
    # A new executor meets an earlier stage only if the client has submitted that again.
    newcomers = zip(cluster.executors[2:], killed_in[1:], strict=True)
    again = any(int(it[0]) < stage for new, stage in newcomers for it in finished(new))
    assert assert_as_local(client, SPECS[name], f"s3://bucket/killed/{name}")
    return len(killed_in) - 1, again


def test_an_executor_is_killed_in_each_stage(site):
    # Side by side, since each mostly waits for the scheduler to give an executor up.
    def build(name):
        with clusters[name] as cluster:
            return build_with_a_kill_in_each_stage(site.client(name), cluster, name)

    clusters = {name: site.cluster().add(2, *EXECUTOR) for name in SPECS}
    with ThreadPoolExecutor(3) as threads:
        outcomes = dict(zip(SPECS, threads.map(build, SPECS), strict=True))
    assert all(kills >= 1 + (name != "row-wise") for name, (kills, _) in outcomes.items()), outcomes
    assert any(again for _, again in outcomes.values()), outcomes


@pytest.mark.parametrize("name", SPECS)
def test_a_passing_error_of_an_executor_s_disk_is_tried_again(site, name):
    client, cache = site.client(f"{name}-disk"), f"s3://bucket/disk/{name}"
    with site.cluster() as cluster:
        cluster.add(1, *EXECUTOR, "--tuning", "fail_spill_write=3")
        succeed(client, prepare(client, SPECS[name], cache, cluster, *spilling()))
        assert cluster.executors[0].said().count("cannot write a spill file") == 1
    assert assert_as_local(client, SPECS[name], cache)


def spilling():
    return ["--tuning", f"{SMALL[1]},resident_bytes=0"]


def test_an_error_that_lasts_comes_back_whole(site):
    client = site.client("lasting")
    with site.cluster().add(1, *EXECUTOR, "--max-spill", "100KiB") as cluster:
        message = fail(client, prepare(client, SPECS["history"], "cache", cluster), 1)
    assert "on the executor" in message and "raise --max-spill" in message


def test_an_executor_whose_rows_cannot_be_fetched_is_named(site):
    if not site.network:
        pytest.skip("this system gives no network namespaces")
    client = site.client("apart")
    with site.cluster().add(1, *EXECUTOR) as cluster:
        host, port = cluster.executors[0].wait_for(r"executor (\S+):(\d+)").groups()
        firewall = f"ip rule add to {host} ipproto tcp dport {port} prohibit".split()
        subprocess.run([*map(str, site.network.hub), *firewall], check=True)
        message = fail(client, prepare(client, SPECS["row-wise"], "cache", cluster), 1)
    assert f"cannot fetch rows from the executor {host}:{port}" in message and "firewall" in message


def test_listening_beyond_loopback_with_no_secret_is_warned_of(site):
    if not site.network:
        pytest.skip("this system gives no network namespaces")
    with Cluster(site.program, {}, site.network).add(1) as open, site.cluster().add(1) as closed:
        for cluster in (open, closed):
            for server in [cluster.scheduler, *cluster.executors]:
                assert ("anyone who can reach 10.0.0." in server.said()) == (cluster is open)
