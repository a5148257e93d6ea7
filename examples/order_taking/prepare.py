"""Writes customers' scripts, and demonstrations of the till's commands, into data/."""

import json
import random
from pathlib import Path
from typing import Any

from cafe import MENU

DATA = Path(__file__).with_name("data")
TRAIN, HELD_OUT, DEMONSTRATIONS = 600, 40, 200
OPENINGS = ["Some {item}, please.", "I'd like {item}.", "Can I get {item}?"]
ADDITIONS = ["And {item}.", "Also {item}.", "Plus some {item}."]
# What a customer may say on changing their mind, and the command for it.
PLAIN_CHANGES = {
    "Actually, no {either}.": "remove {either}",
    "Cancel the {either}.": "remove {either}",
    "Change the {either} to {new}.": "swap {either} {new}",
}
# No demonstration has these, so they are left for RL.
OBLIQUE_CHANGES = {
    "Forget that last one.": "remove {second}",
    "Just the {first}, actually.": "remove {second}",
    "No, make that {new}.": "swap {second} {new}",
    "Sorry, {new} instead of {either}.": "swap {either} {new}",
}
Row = dict[str, Any]


def script(changes: dict[str, str], choose: random.Random) -> list[Row]:
    """Two items and a change of mind. The environment never reads `command`; demonstrations do."""
    first, second, new = choose.sample(MENU, 3)
    items = {"first": first, "second": second, "new": new, "either": choose.choice([first, second])}
    change, command = (each.format(**items) for each in choose.choice(list(changes.items())))
    _, dropped, *added = command.split()
    lines = [
        (choose.choice(OPENINGS).format(item=first), f"add {first}", {first}),
        (choose.choice(ADDITIONS).format(item=second), f"add {second}", {first, second}),
        (change, command, {first, second, *added} - {dropped}),
    ]
    return [{"says": says, "command": command, "want": sorted(want)} for says, command, want in lines]


def demonstration(lines: list[Row]) -> Row:
    turns = (("user", "says"), ("assistant", "command"))
    return {"messages": [{"role": role, "content": line[key]} for line in lines for role, key in turns]}


def main() -> None:
    choose = random.Random(0)
    held_out = [script(PLAIN_CHANGES | OBLIQUE_CHANGES, choose) for _ in range(HELD_OUT)]

    def others(changes: dict[str, str], count: int) -> list[list[Row]]:
        """None starts as a held-out script does."""
        starts = [each[:2] for each in held_out]
        drawn = (script(changes, choose) for _ in range(count))
        return [each for each in drawn if each[:2] not in starts]

    files = {
        "train": [{"script": each} for each in others(PLAIN_CHANGES | OBLIQUE_CHANGES, TRAIN)],
        "eval": [{"script": each} for each in held_out],
        "demonstrations": [demonstration(each) for each in others(PLAIN_CHANGES, DEMONSTRATIONS)],
    }
    DATA.mkdir(exist_ok=True)
    for name, rows in files.items():
        (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"data/{name}.jsonl: {len(rows)} rows")


if __name__ == "__main__":
    main()
