"""The smallest Ceph cluster for an S3 gateway: one monitor, and one OSD that keeps its data in memory.

It has no manager, which is the daemon that would send telemetry.
"""

import os
import shutil
import subprocess
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

USER = "test"


class Cluster:
    """`packages` is where scripts/setup unpacked Ceph. `ports` are those of the gateway and the monitor."""

    def __init__(self, packages: Path, folder: Path, host: str, ports: Sequence[int]) -> None:
        self._packages, self._folder, self._host, self._ports = packages, folder, host, ports
        self._libraries = next(packages.glob("usr/lib/*/ceph/erasure-code")).parents[1]
        search = [self._libraries, self._libraries / "ceph", packages / "lib" / self._libraries.name]
        self.variables = {
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, [*search, packages / "usr/lib"])),
            "CEPH_CONF": str(folder / "ceph.conf"),
            "CEPH_ARGS": "",
        }
        self._daemons: list[subprocess.Popen[Any]] = []

    def start(self, spawn: Callable[..., "subprocess.Popen[Any]"], access_key: str, secret_key: str) -> None:
        """Makes an empty cluster with one S3 user, unless it runs already."""
        if self._daemons:
            return
        shutil.rmtree(self._folder, ignore_errors=True)
        for name in ("mon", "osd", "run"):
            (self._folder / name).mkdir(parents=True)
        fsid, monitor = uuid.uuid4(), f"[v2:{self._host}:{self._ports[1]}]"
        (self._folder / "ceph.conf").write_text(self._configuration(fsid, monitor))
        self._run(f"monmaptool --create --fsid {fsid} --addv a {monitor} monmap")
        self._run("osdmaptool --createsimple 1 osdmap")
        self._run("ceph-mon -i a --mkfs --monmap monmap --osdmap osdmap")
        self._run("ceph-osd -i 0 --mkfs --no-mon-config")
        for words in ("ceph-mon -i a -f", "ceph-osd -i 0 -f --no-mon-config"):
            self._daemons.append(spawn(self._command(words), self.variables))
        self.admin(f"user create --display-name {USER} --access-key {access_key} --secret-key {secret_key}")

    def stop(self) -> None:
        while self._daemons:
            daemon = self._daemons.pop()
            daemon.kill()
            daemon.wait()

    @property
    def process_ids(self) -> list[int]:
        return [daemon.pid for daemon in self._daemons]

    def admin(self, words: str) -> None:
        """Runs radosgw-admin for the S3 user, for example to set a quota."""
        self._run(f"radosgw-admin --uid {USER} {words}")

    def _command(self, words: str) -> list[str]:
        program, *arguments = words.split()
        return [str(self._packages / "usr/bin" / program), *arguments]

    def _run(self, words: str) -> None:
        done = subprocess.run(
            self._command(words),
            env=os.environ | self.variables,
            cwd=self._folder,
            capture_output=True,
            text=True,
            timeout=180,
            check=False,
        )
        if done.returncode:
            raise RuntimeError(f"{words.split()[0]} failed:\n{done.stderr[-3000:]}")

    def _configuration(self, fsid: uuid.UUID, monitor: str) -> str:
        return f"""[global]
fsid = {fsid}
mon_host = {monitor}
public_addr = {self._host}
cluster_addr = {self._host}
ms_bind_msgr1 = false
auth_cluster_required = none
auth_service_required = none
auth_client_required = none
ms_mon_client_mode = crc
keyring = {self._folder}/keyring
run_dir = {self._folder}/run
crash_dir = {self._folder}/run
admin_socket = ""
log_file = {self._folder}/$name.log
mon_cluster_log_file = {self._folder}/cluster.log
mon_data = {self._folder}/mon
mon_data_avail_crit = 0
paxos_propose_interval = 0.05
plugin_dir = {self._libraries}/ceph
erasure_code_dir = {self._libraries}/ceph/erasure-code
osd_class_dir = {self._libraries}/rados-classes
osd_data = {self._folder}/osd
osd_objectstore = memstore
memstore_device_bytes = 4294967296
osd_crush_chooseleaf_type = 0
osd_pool_default_size = 1
osd_pool_default_pg_num = 4
osd_pool_default_pgp_num = 4
rgw_data = {self._folder}/run
rgw_frontends = beast endpoint={self._host}:{self._ports[0]}
rgw_thread_pool_size = 32
"""
