import functools
import hashlib
import http.server
import io
import os
import shutil
import socket
import tarfile
import threading

import pytest

from millrace.stack import nats_binary
from millrace.stack.nats_binary import ensure_nats_server, find_nats_server
from millrace_schemas.errors import MillraceError

PROGRAM = b"#!/bin/sh\necho nats\n"
CHMOD = shutil.which("chmod")


def script(folder, name, body=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / name).chmod(0o755)
    return str(folder / name)


@pytest.fixture(autouse=True)
def releases(tmp_path, monkeypatch):
    """A machine with no programs, and an empty release folder served on loopback."""
    folder = tmp_path / "releases"
    folder.mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(nats_binary, "RELEASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(nats_binary, "SYSTEM_FOLDER", str(tmp_path / "sbin"))
        monkeypatch.setenv("PATH", str(tmp_path / "path"))
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setenv("MILLRACE_HOME", str(tmp_path / "home"))
        monkeypatch.delenv("MILLRACE_NATS_URL", raising=False)
        yield folder
        server.shutdown()


@pytest.fixture
def installer(tmp_path, monkeypatch):
    """Puts a stand-in package tool on PATH, and returns the file that logs its calls."""
    monkeypatch.setattr(os, "geteuid", lambda: 0)

    def installer(name):
        log, binary = tmp_path / "calls", tmp_path / "path" / "nats-server"
        install = f'case "$*" in *install*) echo > "{binary}"; {CHMOD} +x "{binary}";; esac'
        script(tmp_path / "path", name, f'echo "$*" >> "{log}"\n{install}')
        return log

    return installer


def publish(folder, digest=None):
    name = nats_binary.release_name()
    archive = folder / f"{name}.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        member = tarfile.TarInfo(f"{name}/nats-server")
        member.size = len(PROGRAM)
        tar.addfile(member, io.BytesIO(PROGRAM))
    digest = digest or hashlib.sha256(archive.read_bytes()).hexdigest()
    (folder / "SHA256SUMS").write_text(f"{'1' * 64}  {name}.tar.gz.sbom\n{digest}  {archive.name}\n")


def test_path_comes_before_the_system_folder_and_that_before_home(tmp_path):
    assert find_nats_server(tmp_path / "home") is None
    for folder in ("home/bin", "sbin", "path"):
        binary = script(tmp_path / folder, "nats-server")
        assert ensure_nats_server(tmp_path / "home") == binary


def test_release_is_installed_into_home(tmp_path, releases):
    publish(releases)
    binary = ensure_nats_server(tmp_path / "home")
    assert binary == find_nats_server(tmp_path / "home")
    assert [path.read_bytes() for path in (tmp_path / "home" / "bin").iterdir()] == [PROGRAM]


def test_checksum_mismatch_installs_nothing_by_any_route(tmp_path, releases, installer):
    publish(releases, digest="0" * 64)
    calls = installer("apt-get")
    with pytest.raises(MillraceError, match="checksum"):
        ensure_nats_server(tmp_path / "home", system_package=True)
    assert not calls.exists()
    assert find_nats_server(tmp_path / "home") is None


def test_system_package_is_left_alone_outside_set_up(tmp_path, installer):
    calls = installer("apt-get")
    with pytest.raises(MillraceError, match=r"answered 404.*MILLRACE_NATS_URL"):
        ensure_nats_server(tmp_path / "home")
    assert not calls.exists()


@pytest.mark.parametrize("tool", ["apt-get", "brew"])
def test_set_up_falls_back_to_the_system_package(tmp_path, installer, tool):
    installer(tool)
    assert nats_binary.main() == 0
    assert find_nats_server(tmp_path / "home")


def test_sudo_never_asks_for_a_password(tmp_path, installer, monkeypatch):
    script(tmp_path / "path", "apt-get", "exit 1")
    calls = installer("sudo")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    assert nats_binary.main() == 0
    assert all(line.startswith("-n apt-get") for line in calls.read_text().splitlines())


def test_set_up_says_why_each_route_failed(capsys):
    assert nats_binary.main() == 1
    assert "answered 404; there is neither apt-get nor brew. Install it" in capsys.readouterr().err


def test_set_up_does_nothing_when_a_server_is_named(tmp_path, releases, monkeypatch):
    publish(releases)
    monkeypatch.setenv("MILLRACE_NATS_URL", "nats://unused.invalid")
    assert nats_binary.main() == 0
    assert not (tmp_path / "home").exists()


def test_silent_server_does_not_hang_the_install(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(nats_binary, "RELEASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setattr(nats_binary, "SILENCE_SECONDS", 0.05)
        with pytest.raises(MillraceError, match="Timeout"):
            ensure_nats_server(tmp_path / "home")


@pytest.mark.parametrize(
    ("system", "machine", "ending"),
    [
        ("Linux", "x86_64", "linux-amd64"),
        ("Linux", "aarch64", "linux-arm64"),
        ("Darwin", "arm64", "darwin-arm64"),
    ],
)
def test_release_fits_the_machine(monkeypatch, system, machine, ending):
    monkeypatch.setattr("platform.system", lambda: system)
    monkeypatch.setattr("platform.machine", lambda: machine)
    assert nats_binary.release_name() == f"nats-server-{nats_binary.VERSION}-{ending}"
