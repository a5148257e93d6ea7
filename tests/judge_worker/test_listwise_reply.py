import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from millrace_judge.judging.judge import BadVerdict
from millrace_judge.ruler.listwise_reply import read_reply

DRAFT = '{"1": {"reason": "a", "score": 0}, "2": {"reason": "b", "score": 0}}'
FINAL = '{"2": {"reason": "b </think> {", "score": 1}, "1": {"reason": "a", "score": 0.25}}'


@pytest.mark.parametrize(
    "text",
    [
        FINAL,
        f"```json\n{FINAL}\n```",
        f"<think>Perhaps {DRAFT}</think>\n{FINAL}",
        f'A draft: {DRAFT}. On reflection:\n```\n{FINAL}\n```\nAttempt 1 wrote {{"a": 1}}.',
        '{"scores": [{"id": 2, "score": 1}, {"id": "1", "score": "0.25"}]}',
    ],
)
def test_the_final_answer_is_read_and_matched_by_id(text):
    assert [each.score for each in read_reply(text, 2)] == [0.25, 1]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ('{"1": {"score": 1}}', "missing"),
        ('{"1": {"score": 1}, "2": {"score": 1}, "3": {"score": 1}}', "unknown"),
        ('{"1": {"score": 1}, "2": {"score": 1}, "1": {"score": 0}}', "repeated"),
        ('{"1": {"score": 7}, "2": {"score": 1}}', "from 0 to 1"),
        ('{"1": {"score": NaN}, "2": {"score": 1}}', "from 0 to 1"),
        (f"<think>Perhaps {DRAFT}", "no whole JSON"),
        (f"<think>Perhaps {DRAFT}</think>I cannot say.", "no whole JSON"),
        (f"A draft: {DRAFT}. Final: {FINAL[:-9]}", "no whole JSON"),
    ],
)
def test_a_wrong_answer_or_only_a_draft_is_refused(text, cause):
    with pytest.raises(BadVerdict, match=cause):
        read_reply(text, 2)


names = st.sampled_from(["1", "2", "id", "score", "reason"])
leaves = st.none() | st.booleans() | st.floats() | st.integers() | names
values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(names, inner))


@given(st.text(), values)
def test_any_reply_is_read_or_refused(prose, value):
    with contextlib.suppress(BadVerdict):
        assert all(0 <= each.score <= 1 for each in read_reply(prose + json.dumps(value), 1))
