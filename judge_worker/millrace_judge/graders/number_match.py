"""The `number_match` reward, in exact arithmetic."""

import re
from fractions import Fraction

from millrace_judge.graders.reference import reference_text
from millrace_judge.scores import Score
from millrace_schemas.errors import BadInput
from millrace_schemas.messages import Task, Trajectory
from millrace_schemas.reward_spec import NumberMatch

READ_CHARACTERS = 4000  # from the end; also fewer digits than `int` refuses
DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:[eE][-+]?\d{1,3}(?!\d))?"
NUMBER = re.compile(
    rf"""(?P<minus>(?<![\w)-])-[$€£¥]?)?  # not the hyphen of "3-5" or "B-52"
    (?P<top>{DECIMAL})(?:\ ?/\ ?(?P<bottom>{DECIMAL}))?""",
    re.VERBOSE | re.ASCII,
)
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{([-\d.,]+)\}\{([\d.,]+)\}")


def last_number(text: str) -> Fraction | None:
    plain = text[-READ_CHARACTERS:].replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    if not (found := list(NUMBER.finditer(LATEX_FRACTION.sub(r"\1/\2", plain)))):
        return None
    top, bottom = (Fraction((found[-1][part] or "1").replace(",", "")) for part in ("top", "bottom"))
    return (-top if found[-1]["minus"] else top) / bottom if bottom else None


def number_match(reward: NumberMatch, task: Task, attempt: Trajectory) -> Score:
    reference = reference_text(reward, task)
    if (right := last_number(reference)) is None:
        raise BadInput(f"the reference {reference[-80:]!r} holds no number")
    if (given := last_number(attempt.completion)) is None:
        return Score(0.0, reason="The reply holds no number.")
    # Through `str`, so that a tolerance of 0.3 is three tenths and not the float just below.
    allowed = max(Fraction(str(reward.tolerance)), Fraction(str(reward.relative_tolerance)) * abs(right))
    return Score(float(abs(given - right) <= allowed))
