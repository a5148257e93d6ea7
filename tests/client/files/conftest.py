import json

import pytest

from millrace.files.job_file import load_job
from millrace.files.tasks import load_tasks


@pytest.fixture
def tasks_of(tmp_path):
    """The tasks of a job with these tables. A list becomes NAME.jsonl, and text becomes NAME.py."""

    def tasks_of(tables, **files):
        for name, content in files.items():
            if isinstance(content, str):
                (tmp_path / f"{name}.py").write_text(content)
            else:
                (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, content)))
        (tmp_path / "job.toml").write_text(f'name = "a"\nbase_model = "b"\n{tables}')
        return load_tasks(load_job(tmp_path / "job.toml"))

    return tasks_of
