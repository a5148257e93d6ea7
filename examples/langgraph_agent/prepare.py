"""Writes questions about parcels, and demonstrations of the agent's tool, into data/."""

import json
import random
from pathlib import Path
from typing import Any

from langchain_core.utils.function_calling import convert_to_openai_tool
from parcel_agent import SYSTEM, TOOLS, look_up, track

DATA = Path(__file__).with_name("data")
HELD_OUT, DEMONSTRATIONS = 36, 200
QUESTIONS = {
    "city": ["Where is parcel {}?", "Which city is parcel {} in?"],
    "due": ["When is parcel {} due?", "What day will parcel {} come?"],
    "driver": ["Who is bringing parcel {}?", "Which driver has parcel {}?"],
}
Row = dict[str, Any]


def task(parcel: int, choose: random.Random) -> Row:
    field = choose.choice(list(QUESTIONS))
    question = choose.choice(QUESTIONS[field]).format(parcel)
    return {"parcel": parcel, "question": question, "answer": look_up(parcel)[field]}


def demonstration(row: Row, choose: random.Random) -> Row:
    """It calls the tool rightly, then quotes any field of the result. Which one answers is left for RL."""
    parcel = row["parcel"]
    function = {"name": "track", "arguments": json.dumps({"parcel": parcel})}
    return {
        # A rollout function brings its own tools and system message, so a demonstration must repeat them.
        "tools": [convert_to_openai_tool(each) for each in TOOLS],
        "messages": [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": row["question"]},
            {"role": "assistant", "tool_calls": [{"id": "call", "type": "function", "function": function}]},
            {"role": "tool", "tool_call_id": "call", "content": track(parcel)},
            {"role": "assistant", "content": choose.choice(list(look_up(parcel).values()))},
        ],
    }


def main() -> None:
    choose = random.Random(0)
    rows = [task(parcel, choose) for parcel in range(100, 1000)]
    choose.shuffle(rows)
    train = rows[HELD_OUT:]
    shown = [demonstration(row, choose) for row in train[:DEMONSTRATIONS]]
    DATA.mkdir(exist_ok=True)
    for name, content in (("train", train), ("eval", rows[:HELD_OUT]), ("demonstrations", shown)):
        (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
        print(f"data/{name}.jsonl: {len(content)} rows")


if __name__ == "__main__":
    main()
