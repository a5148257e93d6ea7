"""A whole training loop: teach a small model to send a shop's support messages to the right desk."""

import argparse
import asyncio
import csv
import random
import re
from pathlib import Path

from openai import AsyncOpenAI

import millrace

DESKS = "delivery, password or payment"


async def rollout(client: AsyncOpenAI, task: millrace.RolloutTask) -> float:
    messages = [
        {"role": "system", "content": f"Classify the text. Output one word only: {DESKS}."},
        {"role": "user", "content": f"Text: {task['text']}\nCategory (delivery, password, payment):"},
    ]
    reply = await client.chat.completions.create(model="policy", messages=messages)
    words = re.findall("[a-z]+", (reply.choices[0].message.content or "").lower())
    return float(words[:1] == [task["desk"]])


async def main(data: Path, base_model: str, steps: int) -> None:
    rows, held_out = (list(csv.DictReader((data / name).open())) for name in ("train.csv", "eval.csv"))
    async with millrace.connect() as session:
        model = await session.create_model("desks", base_model, max_tokens=4, steps=steps)
        print("before", (await model.evaluate(held_out, rollout)).reward)
        for _ in range(steps):
            step = await model.train(await model.gather(random.sample(rows, 12), rollout))
            print(step.version, step.metrics.get("reward", "(all groups tied)"))
        print("after", (await model.evaluate(held_out, rollout)).reward)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that `millrace init` wrote")
    parser.add_argument("--base-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    asyncio.run(main(**vars(parser.parse_args())))
