import contextlib
import functools
import socket
import subprocess
import time

import pytest
import structlog
from hypothesis import settings

from millrace.stack.nats_binary import find_nats_server
from millrace_services.http.addresses import reserved_port
from millrace_services.process.settings import Settings
from millrace_services.runtime.stage import Stage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# These run whole jobs or many models, start processes or wait out timeouts. So does any use of a deployment.
SLOW = (
    "tests/chaos/test_run.py",
    "tests/dashboard",
    "tests/deploy",
    "tests/docs/test_walkthrough.py",
    "tests/gateway/projects",
    "tests/gateway/test_serving_dialects.py",
    "tests/gateway/test_traffic_archive.py",
    "tests/gateway/test_traffic_migration.py",
    "tests/gateway/test_words.py",
    "tests/inference/test_architectures.py",
    "tests/inference/test_full_weights.py",
    "tests/inference/test_protocol.py",
    "tests/inference/test_replicas.py",
    "tests/inference/test_vllm_replica.py",
    "tests/judge_worker/test_python_reward.py",
    "tests/judge_worker/test_served_judge.py",
    "tests/learner/test_agreement.py",
    "tests/learner/test_architectures.py",
    "tests/learner/test_backends.py",
    "tests/learner/test_constrained_tokens.py",
    "tests/learner/test_damage.py",
    "tests/learner/test_fast_paths.py",
    "tests/learner/test_flex_attention.py",
    "tests/learner/test_full_method.py",
    "tests/learner/test_job_run.py",
    "tests/learner/test_kl.py",
    "tests/learner/test_multi_turn_loss.py",
    "tests/learner/test_optimizer_saves.py",
    "tests/learner/test_quantized.py",
    "tests/learner/test_ranks.py",
    "tests/learner/test_shared_base.py",
    "tests/learner/test_turns.py",
    "tests/releases/test_homes.py",
    "tests/rollout_worker/test_environments.py",
    "tests/rollout_worker/test_mcp_tools.py",
    "tests/rollout_worker/test_rollout_functions.py",
    "tests/rollout_worker/test_sampling.py",
    "tests/services/test_blobs.py",
    "tests/services/test_own_folder.py",
    "tests/services/test_queue_faults.py",
    "tests/services/test_real_templates.py",
    "tests/services/test_rebuilding.py",
    "tests/services/test_stage.py",
    "tests/services/test_worker.py",
    "tests/system",
    "tests/test_examples.py",
)
# Each of these can take from half a minute to three, and CI has no room for them. `make test-long` runs them.
LONG = (
    "tests/chaos/test_run.py::test_jobs_come_whole_",
    "tests/client/comparison/test_eval_command.py::test_versions_and_base_models_",
    "tests/deploy/test_compose_job.py::test_workers_reach_the_cluster_",
    "tests/gateway/test_jobs.py::test_model_that_cannot_load_",
    "tests/learner/test_ranks.py::test_two_ranks_give_the_one_rank_update_",
    "tests/system/test_agents.py::test_a_laptop_with_the_base_install_",
    "tests/system/test_recovery.py::test_ctrl_c_",
    "tests/system/test_recovery.py::test_detached_job_",
    "tests/system/test_recovery.py::test_killed_command_",
    "tests/system/test_upkeep.py::test_a_home_is_scaled_",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.startswith(SLOW) or "deployment" in item.fixturenames:
            item.add_marker("slow")
        if item.nodeid.startswith(LONG):
            item.add_marker("long")
    # Slow files first, or one worker would be left alone with them at the end.
    slow_files = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow_files)


@pytest.fixture(autouse=True)
def default_logging():
    """A command that runs in this process sets the log level, which would hide later tests' warnings."""
    yield
    structlog.reset_defaults()


class Broker:
    """A real nats-server on loopback."""

    def __init__(self, folder, port):
        self.folder, self.port = folder, port
        self.url = f"nats://127.0.0.1:{self.port}"

    def start(self, *options):
        binary = find_nats_server(Settings.from_env().home_path)
        assert binary, "nats-server is missing; run `make setup`"
        command = [binary, "-js", "-a", "127.0.0.1", "-p", str(self.port), "-sd", self.folder, *options]
        self.process = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        for _ in range(500):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.02)
        pytest.fail("nats-server did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()


@contextlib.contextmanager
def running_broker(folder):
    with reserved_port() as port:
        broker = Broker(folder, port)
        broker.start()
        yield broker
        broker.kill()


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


@pytest.fixture
def broker(tmp_path):
    with running_broker(tmp_path / "nats") as broker:
        yield broker


@pytest.fixture
async def connect(broker, tmp_path):
    """Connects any number of stages, in this process, to one broker and one store."""
    stages = []

    async def connect(name="test", **changes):
        values = {"home": str(tmp_path), "nats_url": broker.url, "lease_seconds": 2, "trust_jobs": True}
        stages.append(await Stage.connect(name, Settings(**values | changes)))
        return stages[-1]

    yield connect
    for stage in stages:
        await stage.bus.client.close()


@pytest.fixture
async def stage(connect):
    return await connect()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny model of the named family."""
    from tests.tiny_models import save_tiny_model

    return functools.cache(lambda family="llama": save_tiny_model(tmp_path_factory.mktemp(family), family))
