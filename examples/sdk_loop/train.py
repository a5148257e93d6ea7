"""A whole training loop: teach a small model to tell a question from a statement."""

import argparse
import asyncio
import itertools
import random

from openai import AsyncOpenAI

import millrace

WHO, DOES = (
    ["the cat", "my aunt", "a robot", "the pilot", "our team"],
    ["swim", "cook", "sing", "wait", "win"],
)
PAIRS = itertools.product(WHO, ["can", "will", "should"], DOES)
ROWS = [
    {"text": text.capitalize(), "kind": kind}
    for who, modal, does in PAIRS
    for text, kind in ((f"{modal} {who} {does}?", "question"), (f"{who} {modal} {does}.", "statement"))
]


async def rollout(client: AsyncOpenAI, task: millrace.RolloutTask) -> float:
    prompt = f"Text: {task['text']}\nType (question, statement):"
    messages = [{"role": "system", "content": "Output one word only."}, {"role": "user", "content": prompt}]
    reply = await client.chat.completions.create(model="policy", messages=messages)
    return float((reply.choices[0].message.content or "").strip().lower() == task["kind"])


async def main(base_model: str, steps: int) -> None:
    rows = random.Random(0).sample(ROWS, len(ROWS))
    held_out, rows = rows[:40], rows[40:]
    async with millrace.connect() as session:
        model = await session.create_model("asking", base_model, max_tokens=1, steps=steps)
        print("before", (await model.evaluate(held_out, rollout)).reward)
        for _ in range(steps):
            step = await model.train(await model.gather(random.sample(rows, 8), rollout))
            print(step.version, step.metrics.get("reward", "(all groups tied)"))
        print("after", (await model.evaluate(held_out, rollout)).reward)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--base-model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    asyncio.run(main(**vars(parser.parse_args())))
