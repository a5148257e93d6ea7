from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from millrace_gateway.mixing import Mixer

TASKS = {"a": range(7), "b": range(7, 10), "c": range(10, 60)}


@given(st.tuples(*[st.integers(1, 9)] * 3), st.integers(0, 99))
def test_environments_get_their_share_of_any_stretch_and_no_task_repeats_within_an_epoch(weights, seed):
    mixer = Mixer(TASKS, dict(zip(TASKS, weights, strict=True)), seed)
    drawn = [mixer.task_number(index) for index in range(1200)]
    for (name, own), weight in zip(TASKS.items(), weights, strict=True):
        assert abs(sum(each in own for each in drawn[990:1030]) - 40 * weight / sum(weights)) < 3, name
        counts = Counter(each for each in drawn if each in own)
        assert max(counts.values()) - min(counts[each] for each in own) <= 1
