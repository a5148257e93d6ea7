"""Mail in SQLite's full-text index. Each message is in one inbox, and a search never leaves its inbox."""

import email.policy
import hashlib
import html
import mailbox
import re
import sqlite3
from collections.abc import Iterator
from email.message import EmailMessage
from email.utils import parseaddr, parsedate_to_datetime
from pathlib import Path
from typing import NamedTuple

HITS = 10
BODY_CHARACTERS = 600
HELD_OUT_SHARE = 0.22
REPLY_MARKS = re.compile(r"^(\s*(re|fwd?)\s*:)+", re.IGNORECASE)


class Mail(NamedTuple):
    id: int
    inbox: str
    sender: str
    date: str
    subject: str
    body: str

    def shown(self) -> str:
        return f"From: {self.sender}\nDate: {self.date}\n\n{self.body[:BODY_CHARACTERS]}"


class MailIndex:
    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path)

    @classmethod
    def build(cls, path: Path, source: Path) -> "MailIndex":
        path.unlink(missing_ok=True)
        index = cls(path)
        with index._db as db:
            db.execute(
                "CREATE VIRTUAL TABLE mail USING fts5"
                "(inbox UNINDEXED, sender, date UNINDEXED, subject, body, tokenize = 'porter unicode61')"
            )
            # Sent items and copies in several folders would otherwise each count as a message.
            db.executemany(
                "INSERT INTO mail VALUES (?, ?, ?, ?, ?)", dict.fromkeys(map(_row, _messages(source)))
            )
        return index

    def everything(self) -> list[Mail]:
        return [Mail(*row) for row in self._db.execute("SELECT rowid, * FROM mail")]

    def search(self, inbox: str, query: str, limit: int = HITS) -> list[Mail]:
        """Messages with every word of the query, best first. Quoting keeps the words from being operators."""
        if not (terms := " ".join(f'"{word}"' for word in words(query))):
            return []
        sql = "SELECT rowid, * FROM mail WHERE mail MATCH ? AND inbox = ? ORDER BY rank LIMIT ?"
        return [Mail(*row) for row in self._db.execute(sql, (terms, inbox, limit))]

    def search_text(self, inbox: str, query: str) -> str:
        return "\n".join(f"{each.id}: {each.subject}" for each in self.search(inbox, query)) or "No results."

    def read_text(self, inbox: str, id: int) -> str:
        row = self._db.execute(
            "SELECT rowid, * FROM mail WHERE rowid = ? AND inbox = ?", (id, inbox)
        ).fetchone()
        return Mail(*row).shown() if row else "No such email."


def words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", text)


def _messages(source: Path) -> Iterator[EmailMessage]:
    """An mbox file, or a folder with a message in each file, which covers a maildir and its subfolders."""
    if source.is_dir():
        files = (each for each in sorted(source.rglob("*")) if each.is_file() and each.parent.name != "tmp")
        raw = (each.read_bytes() for each in files)
    else:
        box = mailbox.mbox(source, create=False)
        raw = (box.get_bytes(key) for key in box.iterkeys())
    for content in raw:
        message = email.message_from_bytes(content, policy=email.policy.default)
        if "From" in message:
            yield message


def _row(message: EmailMessage) -> tuple[str, ...]:
    subject = REPLY_MARKS.sub("", _header(message, "Subject")).strip()
    name, address = parseaddr(_header(message, "From"))
    try:
        sent = parsedate_to_datetime(_header(message, "Date"))
        date = f"{sent.day} {sent:%B %Y}"
    except ValueError:
        date = ""
    # The subject's first word picks the inbox, so that no thread or project is split between the two.
    digest = hashlib.sha256("".join(words(subject.lower())[:1]).encode()).digest()
    inbox = "held-out" if digest[0] < 256 * HELD_OUT_SHARE else "train"
    return tuple(
        each.encode(errors="replace").decode()
        for each in (inbox, name or address, date, subject, _body(message))
    )


def _header(message: EmailMessage, name: str) -> str:
    try:
        return " ".join(str(message.get(name, "")).split())
    except (ValueError, IndexError, AttributeError):  # real mail breaks every rule
        return ""


def _body(message: EmailMessage) -> str:
    part = message.get_body(("plain", "html"))
    if part is None:
        return ""
    try:
        text = part.get_content()
    except LookupError:  # a character set that Python does not know
        text = part.get_payload(decode=True).decode(errors="replace")
    if part.get_content_subtype() == "html":
        text = html.unescape(re.sub(r"<[^<>]*>", " ", text))
    return " ".join(text.split())
