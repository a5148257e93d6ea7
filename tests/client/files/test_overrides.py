from unittest.mock import MagicMock

import pytest

from millrace.cli.jobs.training import start_job, train_file
from millrace.cli.shared.job_files import load_runs, load_spec
from millrace_gateway.records.jobs.sweeps import _varied
from millrace_schemas.api.jobs import SweepRequest
from millrace_schemas.errors import BadInput


@pytest.fixture
def job(tmp_path):
    (tmp_path / "train.csv").write_text("text\na\n")
    (tmp_path / "other.csv").write_text("text\nb\n")
    (path := tmp_path / "job.toml").write_text(
        'name = "a"\nbase_model = "b"\n[data]\ntrain = "train.csv"\n[[rewards]]\ntype = "string_check"\n'
    )
    return path


def test_values_are_read_as_in_the_file_and_text_needs_no_quotes(job):
    spec = load_spec(
        job,
        [
            "name=2024",
            "train.learning_rate=2e-4",
            "train.thinking=false",
            "train.algorithm=grpo",
            "data.train=other.csv",
            "data.system=Say yes, no or x=1",
            'data.prompt="{{text}}\\n"',
            "rewards.0.weight=0.5",
            "rewards.0.reference=7",
            'rewards.1={type = "number_match"}',
        ],
    )
    assert (spec.train.learning_rate, spec.train.thinking, spec.train.algorithm) == (2e-4, False, "grpo")
    assert (spec.name, spec.data.system, spec.data.prompt) == ("2024", "Say yes, no or x=1", "{{text}}\n")
    assert spec.data.train == str(job.with_name("other.csv"))
    assert [(each.type, each.weight) for each in spec.rewards] == [("string_check", 0.5), ("number_match", 1)]
    assert spec.rewards[0].reference == "7"


@pytest.mark.parametrize(
    ("sets", "message"),
    [
        (["train.lr=1e-4"], '--set train.lr: unknown key "lr"; did you mean "learning_rate"'),
        (["learning_rate=1e-4"], r"--set learning_rate: .* belongs under \[train\]"),
        (["trian.steps=3"], 'with --set trian.steps: unknown key "trian"'),
        (["train.steps=0"], "--set train.steps: steps must be a whole number"),
        (["train.steps=3\nseed=4"], "--set train.steps: steps must be a whole number"),
        (["train.learning_rate=1e-4,5"], "--set train.learning_rate: learning_rate must be"),
        (["train.beta=0.2"], "job.toml with --set train.beta: .*beta is for"),
        (["data.train=gone.csv"], '--set data.train: no file "gone.csv"'),
        (["rewards.weight=2"], "rewards is a list of 1; name one by its place"),
        (["rewards.3.weight=2"], "rewards is a list of 1"),
        (["name.first=x"], "name is a value"),
        (["train.steps"], "takes KEY=VALUE"),
        (["train.steps=1", "train.steps=2"], "given twice"),
        (["rewards.0.weight=1,2"], r"only keys of \[train\] take a list"),
        (["train.learning_rate=1e-4,0.0001"], "each only once"),
        (["train.seed=1,2,3,4,5", "train.steps=1,2,3,4"], "make 20 runs"),
        (["train.algorithm=grpo,dpo"], "different kinds of rows"),
        (["mcp_servers.a.command=x", "mcp_servers.a.env.API_KEY=hunter2"], r"API_KEY: .* write \$\{NAME\}"),
    ],
)
def test_bad_value_is_refused_by_its_key(job, sets, message):
    with pytest.raises(BadInput, match=message):
        load_spec(job, load_runs(job, sets)[0])


def test_secret_is_not_kept_for_a_runner(job, monkeypatch):
    monkeypatch.setenv("MILLRACE_URL", "http://server.invalid")
    monkeypatch.setattr("millrace.cli.jobs.training.connect", lambda: pytest.fail("the job was started"))
    sets = [
        'rewards.1={type = "ruler", model = "big", base_url = "http://judge.invalid/v1"}',
        "rewards.1.headers.Authorization=Bearer hunter2hunter2",
    ]
    with pytest.raises(BadInput, match="holds a secret"):
        start_job(job, sets, load_spec(job, sets), None, detach=True)


def test_fault_of_the_file_keeps_its_line(job):
    job.write_text(job.read_text() + "wieght = 1\n")
    with pytest.raises(BadInput, match=r"job\.toml line 7"):
        load_spec(job, ["train.steps=3"])


@pytest.mark.parametrize("rates", ["1e-4,auto", "[1e-4, auto]", '[0.0001, "auto"]'])
def test_lists_make_a_sweep_whose_tasks_are_read_with_a_warm_up(job, rates):
    sets = [f"train.learning_rate={rates}", "train.warmup=0,5", "train.steps=9"]
    fullest, vary = load_runs(job, sets)
    assert vary == {"learning_rate": [1e-4, "auto"], "warmup": [0, 5]}
    assert (load_spec(job, fullest).train.warmup, load_spec(job, fullest).train.steps) == (5, 9)
    with pytest.raises(BadInput, match="is a sweep"):
        load_spec(job, sets)


def test_gpus_are_planned_for_a_sweeps_largest_adapter(job):
    fullest, _ = load_runs(job, ["train.lora_rank=8,128,16", "train.warmup=0,5"])
    assert fullest == ["train.lora_rank=128", "train.warmup=5"]


@pytest.mark.parametrize(
    ("sets", "staleness"),
    [
        (["train.quantize=none,4bit"], [4, 0]),
        (["train.quantize=4bit,none"], [0, 4]),
        (["train.quantize=4bit,none", "train.max_staleness=0"], [0, 0]),
    ],
)
def test_each_run_of_a_sweep_has_the_defaults_that_it_would_have_alone(job, monkeypatch, sets, staleness):
    (job.parent / "train.csv").write_text("prompt,reference\na,b\nc,d\n")
    gateway = MagicMock(**{"upload.return_value": "tasks"})
    gateway.__enter__.return_value = gateway
    monkeypatch.setattr("millrace.cli.jobs.training.connect", lambda: gateway)
    monkeypatch.setattr("millrace.cli.jobs.training.attend_sweep", MagicMock())
    monkeypatch.setattr("millrace.stack.gpus.plan_stack_for", lambda *_: [])
    train_file(job, sets, detach=True)
    request = SweepRequest.model_validate(gateway.post.call_args.args[1])
    runs = [_varied(request.spec, {"quantize": each}, "1") for each in request.vary["quantize"]]
    assert [each.train.max_staleness for each in runs] == staleness
