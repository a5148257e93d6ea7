import re
import subprocess
import sys
from pathlib import Path

import pytest

from millrace.files.job_file import load_job
from millrace_schemas.errors import BadInput
from millrace_schemas.job_spec import DataSpec, JobSpec, TrainSpec
from millrace_schemas.reward_spec import PythonReward, RulerReward

JOB = '''\
name = "triage"
base_model = "owner/model"

[data]
train = "train.csv"
prompt = """{{text}}
steps = not a key
[train]"""

[[rewards]]
type = "python"
function = "reward.py:score"

[[rewards]]
type = "ruler"

[train]
steps = 40
'''


@pytest.fixture
def load(tmp_path):
    (tmp_path / "train.csv").write_text("text\na\n")
    (tmp_path / "reward.py").write_text("raise SystemExit\ndef score(completion): ...\n")

    def load(text=JOB, encoding="utf-8"):
        (tmp_path / "job.toml").write_bytes(text.encode(encoding))
        return load_job(tmp_path / "job.toml")

    return load


def test_paths_start_at_the_job_file(load, tmp_path):
    spec = load()
    assert spec.data.train == str(tmp_path / "train.csv")
    assert spec.rewards[0].function == f"{tmp_path}/reward.py:score"
    assert spec.base_model == "owner/model"


def test_models_that_are_folders_become_absolute_and_urls_stay(load, tmp_path):
    (tmp_path / "owner" / "model").mkdir(parents=True)
    text = JOB.replace('"ruler"', '"ruler"\nmodel = "owner/model"').replace("train.csv", "s3://b/t.csv")
    spec = load(text)
    assert spec.base_model == spec.rewards[1].model == str(tmp_path / "owner" / "model")
    assert spec.data.train == "s3://b/t.csv"
    remote = load(text.replace('"ruler"', '"ruler"\nbase_url = "http://judge.invalid/v1"'))
    assert remote.rewards[1].model == "owner/model"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_file_saved_on_windows_gives_the_same_job(load, encoding):
    text = JOB.replace("{{text}}", "Café {{text}}")
    assert load(text.replace("\n", "\r\n"), encoding) == load(text)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps = 40", "stpes = 40", 'line 18: unknown key "stpes"; did you mean "steps"?'),
        ("steps = 40", "lr = 0.1", 'line 18: unknown key "lr"; did you mean "learning_rate"?'),
        ("steps = 40", 'eval = "a"', 'line 18: unknown key "eval" here; it belongs under [data]'),
        ("steps = 40", "rubrik = 1", 'line 18: unknown key "rubrik"; did you mean "rubric", which belongs'),
        ("steps = 40", "zzz = 1", 'line 18: unknown key "zzz"; the keys under [train] are steps,'),
        ("base_model", "basemodel", 'line 2: unknown key "basemodel"; did you mean "base_model"?'),
        ("[data]", "[dta]", 'line 4: unknown key "dta"; did you mean "data"?'),
        ("steps = 40", 'steps = "40"', "line 18: steps must be a whole number (at least 1"),
        (
            "steps = 40",
            "learning_rate = 0",
            'line 18: learning_rate must be a number (above 0 and at most 1) or "auto", not 0',
        ),
        ("steps = 40", 'dtype = "fp16"', 'line 18: dtype must be "auto" or "float32" or "bfloat16"'),
        ("steps = 40", "top_p = 0.9", "line 18: top_p below 1"),
        ("steps = 40", 'method = "full"', 'line 18: method = "full" is not supported yet'),
        ("steps = 40", "warmup = 3", 'line 18: "warmup" is not supported yet'),
        ("steps = 40", "[mcp_servers.a]", 'line 18: "mcp_servers" is not supported yet'),
        ("steps = 40", "[[triggers]]", 'line 18: "triggers" is not supported yet'),
        ("steps = 40", "steps = 1\nsteps = 2", "line 19: not valid TOML (cannot overwrite"),
        ("steps = 40", 'dtype = """\nauto', "line 18: not valid TOML (unterminated string)"),
        ('"triage"', "triage", "line 1: not valid TOML (invalid value); put text in straight quotes"),
        ('"triage"', '"a b"', "line 1: name: use at most 64"),
        ('train = "train.csv"', "", 'line 4: "train" is missing; add it under [data]'),
        ('type = "ruler"', "", 'line 14: this reward needs type = "python" or type = "ruler"'),
        ('"ruler"', '"judge"', 'line 15: type must be "python" or "ruler", not "judge"'),
        ('"ruler"', '"ruler"\napi_key_env = "A"', "line 14: api_key_env needs base_url"),
        ("reward.py:score", "reward.py", 'line 12: function: write it as "file.py:function"'),
        ("reward.py:score", "reward.py:grade", 'line 12: reward.py has no function "grade" (found: score)'),
        ("reward.py", "gone.py", 'line 12: no file "gone.py"'),
        ("train.csv", "gone.csv", 'line 5: no file "gone.csv"'),
        ("train.csv", ".", 'line 5: "." is a folder'),
        ("owner/model", "./gone", 'line 2: no folder "./gone"'),
    ],
)
def test_mistake_is_refused_with_its_line(load, old, new, message):
    with pytest.raises(BadInput) as refusal:
        load(JOB.replace(old, new))
    assert str(refusal.value).startswith(f"job.toml {message}")


@pytest.mark.parametrize("value", ["1", "-1.5", "nan", '""', "true", "[]", "[1]", "{}", "2024-01-02"])
def test_any_value_for_any_key_is_taken_or_refused(load, value):
    base = 'name = "a"\nbase_model = "b"\n'
    data = 'data.train = "train.csv"\n'
    texts = [f"{base}data = {value}", f"{base}{data}train = {value}", f"{base}{data}rewards = {value}"]
    texts += [f"{base}{data}train.{key} = {value}" for key in TrainSpec.model_fields]
    texts += [f'{base}{data}[[rewards]]\ntype = "ruler"\n{key} = {value}' for key in RulerReward.model_fields]
    for text in texts:
        try:
            load(text)
        except BadInput as error:
            assert re.match(r"job\.toml line [3-6]: ", str(error))


def test_reward_with_a_syntax_error_is_refused_with_its_line(load, tmp_path):
    (tmp_path / "reward.py").write_text("import re\n\ndef score(completion)\n    return 1\n")
    with pytest.raises(BadInput, match=r"reward\.py line 3: not valid Python"):
        load()


def test_missing_job_file_is_bad_input(tmp_path):
    for path in (tmp_path, tmp_path / "gone.toml"):
        with pytest.raises(BadInput):
            load_job(path)


def test_reading_files_imports_nothing_heavy():
    code = "import sys, millrace.files.job_file, millrace.files.tasks; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"torch", "transformers", "pyarrow", "numpy", "fsspec"} & set(loaded.split())


@pytest.mark.parametrize(
    ("heading", "section"),
    [
        ("Top level", JobSpec),
        ("`[data]`", DataSpec),
        ('`[[rewards]]` with `type = "python"`', PythonReward),
        ('`[[rewards]]` with `type = "ruler"`', RulerReward),
        ("`[train]`", TrainSpec),
    ],
)
def test_manual_lists_every_key_with_its_default_and_meaning(heading, section):
    manual = (Path(__file__).parents[3] / "docs" / "job-file.md").read_text(encoding="utf-8")
    text = manual.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    listed = {key: rest for key, *rest in re.findall(r"^\| `(\w+)` \|(.*?)\| (.*) \|$", text, re.MULTILINE)}
    described = {key: field for key, field in section.model_fields.items() if field.description}
    assert listed.keys() == described.keys()
    for key, field in described.items():
        default, meaning = listed[key]
        expected = "required" if field.is_required() else "" if field.default is None else str(field.default)
        assert default.strip(' `"') == expected, key
        assert meaning.startswith(field.description), key
