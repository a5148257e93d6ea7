"""A café's till. After each thing that a scripted customer says, the model keys in one command."""

from typing import Any

MENU = ["tea", "coffee", "juice", "milk", "cake", "toast", "soup", "salad", "pie", "rice"]
INVALID_COST = 0.2


class Cafe:
    def setup(self, script: list[dict[str, Any]]) -> str:
        """Each line of the script has what the customer `says`, and all that they `want` by then."""
        self.script = script
        self.ticket: set[str] = set()
        self.turn = self.invalid = 0
        return script[0]["says"]

    def step(self, action: dict[str, Any]) -> dict[str, Any]:
        """Each turn earns its share of 1, as far as the ticket then agrees with the customer."""
        valid = self.key_in(action.get("content") or "")
        wanted = set(self.script[self.turn]["want"])
        agreement = len(self.ticket & wanted) / len(self.ticket | wanted)
        self.turn += 1
        self.invalid += not valid
        done = self.turn == len(self.script)
        return {
            "observation": None if done else self.script[self.turn]["says"],
            "reward": (agreement - (0 if valid else INVALID_COST)) / len(self.script),
            "done": done,
            "info": {"order_right": self.ticket == wanted, "invalid_commands": self.invalid},
        }

    def key_in(self, command: str) -> bool:
        match command.lower().strip().removesuffix(".").split():
            case ["add", item] if item in MENU:
                self.ticket.add(item)
            case ["remove", item] if item in self.ticket:
                self.ticket.remove(item)
            case ["swap", old, new] if old in self.ticket and new in MENU:
                self.ticket = self.ticket - {old} | {new}
            case _:
                return False
        return True
