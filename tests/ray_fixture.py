"""The `ray_cluster` fixture: a real Ray of two nodes, in a network namespace that has only loopback.

The tests' own process stays outside, so whatever talks to the cluster goes through `call`, `run` or `popen`.
Where namespaces are not allowed, both nodes listen on 127.0.0.1 alone.
"""

import ctypes
import fcntl
import importlib.util
import os
import pickle
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
CLONE_NEWUSER, CLONE_NEWNET, PR_SET_PDEATHSIG, SIOCSIFFLAGS, IFF_UP = 0x10000000, 0x40000000, 1, 0x8914, 1
# A child begins with this, as only a process with one thread can change its user namespace.
ENTER = f"""
import ctypes, os, sys
holder, *command = sys.argv[1:]
libc = ctypes.CDLL(None, use_errno=True)
for kind in ("user", "net") if holder else ():
    if libc.setns(os.open(f"/proc/{{holder}}/ns/{{kind}}", os.O_RDONLY), 0):
        sys.exit(f"setns: {{os.strerror(ctypes.get_errno())}}")
libc.prctl({PR_SET_PDEATHSIG}, 9)
os.execvp(command[0], command)
"""
# `ray start` would trade 127.0.0.1 for the machine's outer address, and listen there.
START_ON_LOCALHOST = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""


class TwoNodes:
    """`address` is what `--ray` takes. `hosts` are the nodes' addresses, the head's first."""

    def __init__(self, folder, cpus=1, store_mb=200, namespace=True):
        self.folder, self._cpus, self._store_mb = folder, cpus, store_mb
        self._children, self._nodes, self._driver = [], {}, None
        self._token = os.urandom(16).hex()
        self._holder = _new_namespace() if namespace else None
        self.isolated = self._holder is not None
        self.hosts = ["127.0.0.2", "127.0.0.3"] if self.isolated else ["127.0.0.1"] * 2
        self.address = f"{self.hosts[0]}:{6379 if self.isolated else _free_port()}"
        # Without this file the head asks the clouds' metadata services where it is, statistics or not.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")

    def popen(self, command, env=None, **options):
        """`subprocess.Popen` beside the cluster. `env` is added to ours."""
        ours = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        ours |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": str(self.folder)}
        ours["RAY_AUTH_TOKEN"] = self._token
        ours["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # our own address is then not looked for
        holder = str(self._holder.pid) if self._holder else ""
        child = subprocess.Popen(
            [sys.executable, "-S", "-c", ENTER, holder, *map(str, command)],
            env=ours | (env or {}),
            start_new_session=True,
            **options,
        )
        self._children.append(child)
        return child

    def run(self, *arguments, **options):
        """Run `datasys-trace` with these arguments, to a `CompletedProcess` with text."""
        command = [Path(sys.executable).with_name("datasys-trace"), *arguments]
        with self.popen(command, stdout=-1, stderr=-1, text=True, **options) as child:
            try:
                out, err = child.communicate(timeout=200)
            finally:
                child.kill()
        return subprocess.CompletedProcess(command, child.returncode, out, err)

    def call(self, function, *arguments, **keywords):
        """A module's function, called in one lasting process beside the cluster. Quicker than `run`."""
        if self._driver is None or self._driver.poll() is not None:
            command = [sys.executable, "-c", "from tests.ray_fixture import _serve; _serve()"]
            self._driver = self.popen(command, cwd=ROOT, stdin=-1, stdout=-1)
        pickle.dump((function, arguments, keywords), self._driver.stdin)
        self._driver.stdin.flush()
        result, error = pickle.load(self._driver.stdout)
        if error:
            raise error
        return result

    def start(self, *numbers, env=None):
        """Start these nodes, and wait for them. 0 is the head."""
        for number in numbers:
            head = ["--head", "--port", self.address.split(":")[1], "--include-dashboard=false"]
            head += ["--no-monitor", "--system-config", '{"health_check_period_ms": 500}']
            command = [sys.executable, "-c", START_ON_LOCALHOST, "start", "--block", "--disable-usage-stats"]
            command += ["--address", self.address] if number else head
            command += ["--node-ip-address", self.hosts[number], "--num-cpus", self._cpus, "--num-gpus", 0]
            command += ["--object-store-memory", self._store_mb << 20, "--include-log-monitor=false"]
            command += ["--min-worker-port", 0, "--max-worker-port", 0, "--dashboard-agent-listen-port", 0]
            added = {"HOME": str(self.folder), "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
            added |= {"TZ": "FAR-13", "LC_ALL": "C"} if number else {}  # no result may depend on these
            added |= {"DATASYS_TEST_NODE": str(number)} | (env or {})
            log = self.folder / f"node-{number}.log"
            with log.open("w") as file:
                node = self.popen(command, added, cwd=self.folder, stdout=file, stderr=file)
            self._nodes[number], deadline = node, time.monotonic() + 120
            while "Ray runtime started" not in log.read_text():
                assert node.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)

    def kill(self, number=1):
        """As if the node had lost its power. `start` brings it back."""
        _kill_session(self._nodes.pop(number))

    def revive(self):
        """Start the second node if it has been killed."""
        self.start(*{1} - self._nodes.keys())

    def stop(self):
        for child in [*reversed(self._children), *filter(None, [self._holder])]:
            _kill_session(child)
            for pipe in filter(None, (child.stdin, child.stdout, child.stderr)):
                with suppress(OSError):
                    pipe.close()


@contextmanager
def two_nodes(**settings):
    folder = Path(tempfile.mkdtemp(prefix="ray", dir="/tmp"))  # short, as it holds sockets
    cluster = TwoNodes(folder, **settings)
    try:
        cluster.start(0, 1)
        yield cluster
    finally:
        cluster.stop()
        shutil.rmtree(folder)


@pytest.fixture(scope="session")
def ray_cluster(private_cache):
    """Each node has one CPU. A test that kills the second node starts it again."""
    if sys.platform != "linux" or not importlib.util.find_spec("ray"):
        pytest.skip("needs Linux and Ray")
    with two_nodes() as cluster:
        yield cluster


def _members(session):
    for entry in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            state, _, _, its_session = entry.read_text().rpartition(")")[2].split()[:4]
            if int(its_session) == session and state != "Z":
                yield int(entry.parent.name)


def _kill_session(leader):
    """Ray's workers have process groups of their own, but stay in the session that we began."""
    if leader.returncode is not None and Path(f"/proc/{leader.pid}").exists():
        return  # its number has gone to another process
    while members := list(_members(leader.pid)):
        for member in members:
            with suppress(ProcessLookupError):
                os.kill(member, signal.SIGKILL)
        time.sleep(0.01)
    leader.wait()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _new_namespace():
    command = [sys.executable, "-c", "from tests.ray_fixture import _hold; _hold()"]
    holder = subprocess.Popen(command, cwd=ROOT, stdin=-1, stdout=-1, start_new_session=True)
    if holder.stdout.readline():
        return holder
    holder.communicate()
    return None


def _hold():
    """Make the namespace, say so, and keep it until the input closes."""
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None).unshare(CLONE_NEWUSER | CLONE_NEWNET):
        return
    with suppress(PermissionError), socket.socket() as control:
        for name, text in {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items():
            Path("/proc/self", name).write_text(text)
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
        print("up", flush=True)
        sys.stdin.read()


def _serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek():
        function, arguments, keywords = pickle.load(sys.stdin.buffer)
        try:
            answer = function(*arguments, **keywords), None
        except BaseException as error:
            error.add_note(traceback.format_exc())
            answer = None, error
        answers.write(pickle.dumps(answer))
        answers.flush()
