"""Uploaded Python graders, in the real sandbox."""

import asyncio
import errno
import socket
import sys

import psutil
import pytest

from millrace_schemas.config.rewards import OpenAIReward
from tests.judge_worker.groups import rewards_of, scored
from tests.judge_worker.sandboxes import needs_bubblewrap, python_grader
from tests.pipeline import eventually

SPINNING_PARENT = """
import asyncio
from millrace_judge.sandbox.process import Sandbox

async def main():
    process = Sandbox("def grade(sample, item):\\n    while sample: pass\\n    return 1", 100)
    await process.grade({}, {})
    spinning = asyncio.create_task(process.grade({"spin": True}, {}))
    await asyncio.sleep(0)
    print("spinning", flush=True)
    await spinning

asyncio.run(main())
"""


@pytest.fixture
def graded(client_panel, monkeypatch):
    monkeypatch.setenv("MILLRACE_SANDBOX", "bubblewrap")
    return lambda *body, **options: client_panel({"type": "openai", "grader": python_grader(*body)} | options)


def errors_of(group):
    return [each.error for each in group.trajectories]


async def test_without_the_sandbox_even_a_trusting_judge_runs_nothing(stage, panel, tmp_path):
    assert stage.settings.trust_jobs
    grader = python_grader(f"open({str(tmp_path / 'ran')!r}, 'w')", "return 1")
    group = await scored(panel(OpenAIReward(type="openai", grader=grader)), "a")
    assert "MILLRACE_SANDBOX=bubblewrap" in group.cause and "runner" in group.cause
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("bwrap", [None, "#!/bin/sh\necho 'bwrap: no namespaces' >&2\nexit 1\n"])
async def test_a_sandbox_that_cannot_start_says_so_and_never_falls_back(graded, monkeypatch, tmp_path, bwrap):
    monkeypatch.setenv("PATH", str(tmp_path))
    if bwrap:
        (tmp_path / "bwrap").write_text(bwrap)
        (tmp_path / "bwrap").chmod(0o755)
    group = await scored(graded("return 1"), "a")
    assert rewards_of(group) == [None]
    assert "the sandbox cannot start" in group.cause
    assert ("no namespaces" if bwrap else "not installed") in group.cause


@needs_bubblewrap
async def test_a_grader_gets_sample_and_item_and_installed_packages_in_a_warm_process(graded):
    panel = graded(
        "import numpy",
        "print('thinking')",
        "grade.calls = getattr(grade, 'calls', 0) + 1",
        "assert item['messages'][0]['role'] == 'user'",
        "return numpy.float32(sample['output_json']['n'] * item['times'] + grade.calls)",
    )
    assert [rewards_of(await scored(panel, '{"n": 2}', fields={"times": 10})) for _ in "ab"] == [[21], [22]]


@needs_bubblewrap
async def test_a_grader_reaches_no_socket_file_variable_or_new_process(graded, monkeypatch, tmp_path):
    monkeypatch.setenv("A_SECRET", "hidden")
    (tmp_path / "secret").write_text("1")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        tries = {
            f"socket.create_connection({listener.getsockname()}, 5)": "PermissionError",
            f"open({str(tmp_path / 'secret')!r})": "FileNotFoundError",
            f"open({str(tmp_path / 'written')!r}, 'w')": "FileNotFoundError",
            "open('scratch', 'w')": "Read-only",
            "os.environ['A_SECRET']": "KeyError",
            "os.fork()": "PermissionError",
            "threading.Thread().start()": "can't start new thread",
            # Not every build of Python has os.memfd_create. The KeyError shows the result and errno.
            "{}[ctypes.CDLL(None, use_errno=True).memfd_create(b'memory', 0), ctypes.get_errno()]": (
                f"KeyError: (-1, {errno.EPERM})"
            ),
            "resource.setrlimit(resource.RLIMIT_AS, (-1, -1))": "not allowed",
        }
        panel = graded(
            "import ctypes, os, resource, socket, threading", "eval(sample['output_text'])", "return 1"
        )
        group = await scored(panel, *tries, "os.getpid()")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert rewards_of(group) == [None] * len(tries) + [1]
    for cause, error in zip(tries.values(), errors_of(group), strict=False):
        assert cause in error
    assert not (tmp_path / "written").exists()


@needs_bubblewrap
async def test_a_failing_call_is_unscored_with_its_cause_and_spares_the_others(graded):
    faults = {
        "1 / 0": 'division by zero\n  File "grader.py", line 3',
        "float('nan')": "returned nan, not a finite number",
        "None": "not a finite number",
        "'1'": "not a finite number",
        "os._exit(3)": "exited (3)",
        "ctypes.string_at(0)": "Segmentation fault",
        "bytearray(3 * 2**30)": "more than 2 GiB",
        "[print('x' * 2**16) for _ in iter(int, 1)]": "printed more than 1 MiB",
        "[os.write(4, b'x' * 2**16) for _ in iter(int, 1)]": "unreadable",
        "[os.write(4, bytes(2**16)) for _ in iter(int, 1)]": "unreadable",
    }
    group = await scored(
        graded("import ctypes, os", "return eval(sample['output_text'], locals())"), *faults, "0.5"
    )
    assert rewards_of(group) == [None] * len(faults) + [0.5]
    for cause, error in zip(faults.values(), errors_of(group), strict=False):
        assert cause in error


@needs_bubblewrap
async def test_a_hang_is_stopped(graded):
    group = await scored(graded("while True: pass", timeout=0.2), "a")
    assert "did not return in 0.2 s" in group.cause


@needs_bubblewrap
async def test_a_grader_dies_with_its_parent():
    parent = await asyncio.create_subprocess_exec(
        sys.executable, "-c", SPINNING_PARENT, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await parent.stdout.readline() == b"spinning\n"
        confined = psutil.Process(parent.pid).children(recursive=True)
    finally:
        parent.kill()
        await parent.wait()

    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert confined
    await eventually(lambda: all(map(gone, confined)), 30)
