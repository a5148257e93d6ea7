"""Indexes a mailbox, and writes questions and demonstrations for it into data/."""

import argparse
import json
import random
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from invented_mail import write_mailbox
from mail_index import Mail, MailIndex, words
from reward import DONT_KNOW

DATA = Path(__file__).with_name("data")
MOST_HELD_OUT = 120
DEMONSTRATIONS = 200
FILLERS = {
    "the",
    "is",
    "of",
    "for",
    "was",
    "with",
    "who",
    "when",
    "which",
    "about",
    "did",
    "has",
    "sent",
    "email",
}
Row = dict[str, Any]
Questions = dict[str, tuple[str, str]]  # a question and its answer, by the subject of the message


def header_questions(mails: list[Mail], choose: random.Random) -> Questions:
    """For mail that we know nothing about: who sent a message, or when, where its subject is its own."""
    subjects = Counter(each.subject.lower() for each in mails)
    asked = {}
    for mail in mails:
        if subjects[mail.subject.lower()] == 1 and 2 <= len(words(mail.subject)) <= 10 and mail.date:
            who = f'Who sent the email about "{mail.subject}"?', mail.sender
            when = f'When was the email about "{mail.subject}" sent?', mail.date
            asked[mail.subject] = choose.choice([who, when])
    return asked


def scripted_attempt(index: MailIndex, row: Row, asked: Questions, choose: random.Random) -> list[Row]:
    """A naive agent: it searches for the question's rarest word or two, and trusts the first hit.

    It shows the model how tools are called, and leaves the searching for RL to improve.
    """
    inbox, question = row["inbox"], row["question"]
    counts = {
        word: len(index.search(inbox, word, limit=10**6))
        for word in words(question)
        if word.lower() not in FILLERS
    }
    rarest = sorted(filter(counts.get, counts), key=counts.__getitem__)[: choose.choice([1, 1, 2])]
    query = " ".join(rarest)
    messages = [{"role": "user", "content": question}]
    messages += tool_use("search", {"query": query}, index.search_text(inbox, query))
    hits = index.search(inbox, query)
    if hits:
        messages += tool_use("read", {"id": hits[0].id}, index.read_text(inbox, hits[0].id))
    answer = asked[hits[0].subject][1] if hits and hits[0].subject in asked else DONT_KNOW
    return [*messages, {"role": "assistant", "content": answer}]


def tool_use(name: str, arguments: Row, result: str) -> Iterator[Row]:
    call = {"id": name, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    yield {"role": "assistant", "tool_calls": [call]}
    yield {"role": "tool", "tool_call_id": name, "content": result}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "mailbox", nargs="?", type=Path, help="an mbox file or a maildir; default: a made-up one"
    )
    source = parser.parse_args().mailbox
    if source and not source.exists():
        parser.error(f"{source} does not exist")
    DATA.mkdir(exist_ok=True)
    choose = random.Random(0)
    invented = {} if source else write_mailbox(DATA / "mail.mbox")
    index = MailIndex.build(DATA / "mail.db", source or DATA / "mail.mbox")
    mails = index.everything()
    asked = invented or header_questions(mails, choose)
    rows = [
        {"question": asked[each.subject][0], "answer": asked[each.subject][1], "inbox": each.inbox}
        for each in mails
        if each.subject in asked
    ]
    choose.shuffle(rows)
    train = [row for row in rows if row["inbox"] == "train"]
    held_out = [row for row in rows if row["inbox"] != "train"][:MOST_HELD_OUT]
    if not train or not held_out:
        parser.error(f"{source} gave {len(mails)} messages, too few with a subject of their own")
    shown = [{"messages": scripted_attempt(index, row, asked, choose)} for row in train[:DEMONSTRATIONS]]
    for name, content in (("train", train), ("eval", held_out), ("demonstrations", shown)):
        (DATA / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in content))
    right = sum(
        scripted_attempt(index, row, asked, choose)[-1]["content"] == row["answer"] for row in held_out
    )
    print(f"{len(mails)} messages: {len(train)} questions to train on, {len(held_out)} held out")
    print(f"The script behind the demonstrations answers {right / len(held_out):.0%} of those rightly")


if __name__ == "__main__":
    main()
