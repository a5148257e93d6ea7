"""Starts the broker and a process for each stage, and keeps them running."""

import contextlib
import json
import os
import secrets
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

import structlog

from millrace.gateway_client import GatewayClient
from millrace.stack.child import Child, stop_all
from millrace.stack.home import Home, RunningStack
from millrace.stack.nats_binary import ensure_nats_server
from millrace_schemas.errors import BadInput, Conflict, MillraceError, Unavailable
from millrace_schemas.names import STAGES
from millrace_services.addresses import EVERY_ADDRESS, LOOPBACK, http_url, listen
from millrace_services.settings import Settings

log = structlog.get_logger()
START_SECONDS = 120
STOP_SECONDS = 8


class Supervisor:
    def __init__(self, settings: Settings, port: int, scale: dict[str, int], on_demand: bool) -> None:
        self._settings, self._port, self._scale, self._on_demand = settings, port, scale, on_demand
        self._home = Home(settings.home_path)
        self._stop = threading.Event()
        self._broker: list[Child] = []
        self._stages: list[Child] = []

    def run(self, on_ready: Callable[[RunningStack], None]) -> None:
        """Returns, with nothing left running, on a signal or when an on-demand stack has no user."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, lambda *_: self._stop.set())
        with contextlib.ExitStack() as self._locks:
            self._take_home()
            try:
                stack = self._start()
                if self._wait_until_ready(stack):
                    self._publish(stack)
                    on_ready(stack)
                    self._watch(stack)
            finally:
                self._home.withdraw()
                stop_all(self._stages, STOP_SECONDS)
                stop_all(self._broker, STOP_SECONDS)

    def _take_home(self) -> None:
        for _ in range(10):  # a command that checks for a stack holds the lock for a moment
            if lock := self._home.lock("stack"):
                self._locks.enter_context(lock)
                self._home.withdraw()
                return
            time.sleep(0.05)
        raise Conflict(f"a stack is already running in {self._home.path}; see `millrace status`")

    def _start(self) -> RunningStack:
        settings = self._settings
        with listen(settings.host, self._port) as probe:
            port = probe.getsockname()[1]
            nats_url = settings.nats_url or self._start_broker()
        api_key = settings.api_key or self._home.api_key()
        defaults = {
            "MILLRACE_DRAIN_SECONDS": "1",
            # On loopback, whoever submits a job is the person who runs the stack.
            "MILLRACE_TRUST_JOBS": str(int(settings.host in LOOPBACK)),
        }
        fixed = {
            "MILLRACE_HOME": str(self._home.path),
            "MILLRACE_NATS_URL": nats_url,
            "MILLRACE_API_KEY": api_key,
            "MILLRACE_PORT": str(port),
        }
        for stage in STAGES:
            command = [sys.executable, "-P", "-m", "millrace", "run", stage]
            for _ in range(self._scale.get(stage, 1)):
                self._stages.append(Child(stage, command, {**defaults, **os.environ, **fixed}))
        url = http_url("127.0.0.1" if settings.host in EVERY_ADDRESS else settings.host, port)
        return RunningStack(
            url=url,
            api_key=api_key,
            nats_url=nats_url,
            pids={},
            supervisor=os.getpid(),
            on_demand=self._on_demand,
        )

    def _start_broker(self) -> str:
        binary = ensure_nats_server(self._home.path)
        with listen("127.0.0.1", 0) as probe:
            port = probe.getsockname()[1]
        password = f"p{secrets.token_hex(24)}"
        # In a private file, because a command line is visible to every user of the machine.
        config = {"listen": f"127.0.0.1:{port}", "authorization": {"user": "millrace", "password": password}}
        path = self._home.write_private("nats.conf", json.dumps(config, indent=2).encode())
        command = [binary, "-c", str(path), "-js", "-sd", str(self._home.path / "nats")]
        self._broker.append(
            Child("nats", [*command, "-l", str(self._home.path / "nats.log")], dict(os.environ))
        )
        return f"nats://millrace:{password}@127.0.0.1:{port}"

    def _wait_until_ready(self, stack: RunningStack) -> bool:
        deadline = time.monotonic() + START_SECONDS
        with GatewayClient(stack.url, stack.api_key, patience=0) as gateway:
            while not self._should_stop():
                if dead := next(
                    (c for c in self._broker + self._stages if c.process.poll() is not None), None
                ):
                    where = self._home.path / "nats.log" if dead.name == "nats" else "its last lines above"
                    kind = BadInput if dead.process.returncode == 2 else MillraceError
                    raise kind(f"{dead.name} stopped as it started; see {where}")
                with contextlib.suppress(Unavailable):
                    present = {(each["host"], each["pid"]) for each in gateway.get("/v1/status")["workers"]}
                    if all((socket.gethostname(), child.process.pid) in present for child in self._stages):
                        return True
                if time.monotonic() > deadline:
                    raise Unavailable(f"the stack was not ready after {START_SECONDS} s")
        return False

    def _watch(self, stack: RunningStack) -> None:
        while not self._should_stop():
            for child in self._broker + self._stages:
                status = child.process.poll()
                if child.revive():
                    log.warning("restarted", process=child.name, exit_status=status)
                    self._publish(stack)

    def _should_stop(self) -> bool:
        if self._on_demand and (unused := self._home.lock("users")):
            self._locks.enter_context(unused)  # a command that starts now waits, then starts a new stack
            return True
        return self._stop.wait(0.1)

    def _publish(self, stack: RunningStack) -> None:
        children = self._broker + self._stages
        stack.pids = {name: [c.process.pid for c in children if c.name == name] for name in ("nats", *STAGES)}
        self._home.publish(stack)
