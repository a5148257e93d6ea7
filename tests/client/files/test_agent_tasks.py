import json

import pytest

from millrace_schemas.errors import BadInput

DATA = 'data.train = "train.jsonl"\n'
BOTH = f'{DATA}data.eval = "train.jsonl"\n'
SHOP = 'environment.class = "code.py:Shop"\n'
RUN = 'environment.rollout = "code.py:run"\n'
HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "search", "parameters": {"type": "object"}}
TOOL = {"type": "function", "function": FUNCTION}


def test_each_environment_holds_out_its_own_share(tasks_of):
    tables = "".join(f'[[environments]]\nname = "{name}"\ndata.train = "{name}.jsonl"\n' for name in "ab")
    tasks = tasks_of(
        tables, a=[{"prompt": f"q{n}"} for n in range(300)], b=[{"prompt": n, "id": n} for n in "xy"]
    )
    assert [task.environment for task in tasks.eval].count("b") == 1
    assert (
        {task.environment for task in tasks.train} == {task.environment for task in tasks.eval} == {"a", "b"}
    )
    assert tasks.field_names == {"a": {"prompt"}, "b": {"prompt", "id"}}
    assert any(note.startswith("b: held out 1 of 2 rows") for note in tasks.notes)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": HI, "tools": [TOOL]},
        {"messages": HI, "Tools": json.dumps([TOOL])},
        {"messages": HI, "tools": [{"type": "function", "description": None, **FUNCTION}]},
        {"prompt": "Hi", "tools": [TOOL]},
        {"prompt": "Hi", "tools": [FUNCTION | {"parameters": '{"type": "object"}'}]},
    ],
)
def test_tools_column_is_offered_to_the_model(tasks_of, row):
    (task,) = tasks_of(BOTH, train=[row]).train
    assert task.tools == [TOOL]
    assert task.fields.keys() <= {"prompt"}


@pytest.mark.parametrize("tools", ["hammer, saw", ["hammer"], [{"name": "hammer"}]])
def test_other_column_called_tools_stays_a_field(tasks_of, tools):
    (task,) = tasks_of(BOTH, train=[{"prompt": "Hi", "tools": tools}]).train
    assert (task.tools, task.fields["tools"]) == ([], tools)


def test_reward_that_asks_for_the_tools_gets_them(tasks_of):
    reward = 'rewards = [{type = "python", function = "code.py:score"}]'
    tasks = tasks_of(BOTH + reward, train=[{"messages": HI, "tools": [TOOL]}], code="def score(tools): ...")
    assert tasks.train[0].fields == {"tools": [TOOL]}


@pytest.mark.parametrize(
    ("tools", "message"),
    [
        ("search", '"tools" must be a list'),
        (["search"], "tool 1 has no name"),
        ([TOOL, {"type": "web_search"}], 'tool 2 has the type "web_search"'),
        ([{"name": "a", "parameters": []}], "tool 1: parameters must be a JSON Schema"),
        ([TOOL, TOOL], 'two tools are called "search"'),
    ],
)
def test_bad_tools_are_refused_with_their_line(tasks_of, tools, message):
    with pytest.raises(BadInput, match=f"^train.jsonl line 1: {message}"):
        tasks_of(BOTH, train=[{"messages": HI, "tools": tools}])


@pytest.mark.parametrize("system", ["", "Sell."])
def test_own_code_needs_no_prompt_and_is_held_out_by_fields(tasks_of, system):
    rows = [{"item": number % 100} for number in range(200)]
    tables = f'{DATA}{SHOP}data.system = "{system}"'
    tasks = tasks_of(tables, train=rows, code="class Shop: ...")
    assert tasks.train[0].messages == [{"role": "system", "content": system}] * bool(system)
    held_out = {task.fields["item"] for task in tasks.eval}
    assert 3 < len(held_out) < 20
    assert held_out.isdisjoint(task.fields["item"] for task in tasks.train)
    edited = tasks_of(tables, code="class Shop:\n def setup(self, Item): ...")
    assert {task.fields["Item"] for task in edited.eval} == held_out


def test_reference_template_fills_the_field(tasks_of):
    rows = [{"prompt": "Hi", "Answer": 7, "reference": "a book"}]
    assert tasks_of(BOTH + 'data.reference = "#{{answer}}"', train=rows).train[0].fields["reference"] == "#7"


@pytest.mark.parametrize(
    ("tables", "code", "name", "reader"),
    [
        ('rewards = [{type = "string_check", reference = "{{UserId}}"}]', "", "UserId", "the reward"),
        (
            'rewards = [{type = "number_match", reference = "{{item.userId}}"}]',
            "",
            "item.userId",
            "the reward",
        ),
        ('mcp_servers.a = {command = "a", arguments.u = "{{User Id}}"}', "", "User Id", 'the MCP server "a"'),
        (SHOP, "class Shop:\n def setup(self, userId, a=1, *, b=2, **rest): ...", "userId", "Shop.setup in"),
        (RUN, 'async def run(client, task):\n return task["USER_ID"]', "USER_ID", "run in code.py"),
        (
            RUN,
            'async def run(client, row):\n return row.messages, row["tools"], row.userId',
            "userId",
            "run in",
        ),
        (RUN, 'async def run(client, task):\n return task.fields["userId"]', "userId", "run in"),
    ],
)
def test_wanted_column_is_aliased_and_checked_in_every_row(tasks_of, tables, code, name, reader):
    rows = [{"prompt": "a", "user_id": 1}]
    assert tasks_of(BOTH + tables, train=rows, code=code).train[0].fields[name] == 1
    with pytest.raises(BadInput, match=f'^train.jsonl line 2: no column "{name}", which {reader}'):
        tasks_of(BOTH + tables, train=[*rows, {"prompt": "b"}])


@pytest.mark.parametrize(
    "body",
    [
        'return task.get("hint")',
        'if "hint" in task: return task["hint"]',
        'return task["hint"] if "hint" in task else 0',
        'return [task["hint"] for _ in task.get("hints", [])]',
        'task["hint"] = 1; return task["hint"]',
        'task = {"hint": 1} | task; return task["hint"]',
        'add_hint(task); return task["hint"]',
        'with suppress(KeyError): return task["hint"]',
    ],
)
def test_key_that_a_rollout_may_do_without_is_not_required(tasks_of, body):
    tasks = tasks_of(
        BOTH + RUN, train=[{"id": 1}, {"Hint": "a"}], code=f"async def run(client, task):\n {body}"
    )
    assert [task.fields.get("hint") for task in tasks.train] == [None, "a"]
