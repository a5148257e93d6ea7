"""A made-up company's mailbox. Each message settles one thing about a project, and names a wrong value."""

import mailbox
import random
from datetime import UTC, datetime, timedelta
from email.message import EmailMessage
from email.utils import format_datetime
from pathlib import Path
from typing import NamedTuple

MESSAGES_A_PROJECT = 4
PROJECTS = """
Acorn Alder Amber Anchor Anvil Apex Arrow Aspen Atlas Aurora Badger Bamboo Basalt Beacon Birch Bison
Blizzard Boulder Bramble Breeze Bronze Cactus Canyon Cedar Cinder Citrus Clover Cobalt Comet Compass Condor
Copper Coral Cosmos Coyote Crane Crater Cricket Crystal Cypress Delta Dolphin Dune Eagle Echo Eclipse Elm
Ember Falcon Fern Finch Fjord Flint Fox Galaxy Garnet Gecko Geyser Glacier Granite Harbor Hawk Hazel Heron
Horizon Iris Ivory Jade Jaguar Juniper Kelp Kestrel Lagoon Lantern Laurel Lemur Lotus Lynx Magnet Mango
Maple Marble Meadow Mercury Meteor Mirage Monsoon Moss Nebula Nectar Nickel Nova Oasis Olive Onyx Opal Orbit
Orchid Osprey Otter Panda Pebble Pelican Pepper Phoenix Pine Prairie Prism Puma Quartz Raven Reef Ripple
Saffron Sequoia Sierra Sparrow Spruce Summit Thistle Thunder Tiger Topaz Tulip Tundra Velvet Violet Walnut
Walrus Willow Wren Zebra Zenith Zinc
""".split()  # noqa: SIM905
PEOPLE = ["Amara", "Boris", "Chen", "Dana", "Elif", "Farid", "Greta", "Hugo", "Ines", "Jonas", "Kofi", "Lena"]
CITIES = [
    "Lisbon",
    "Oslo",
    "Vienna",
    "Dublin",
    "Madrid",
    "Prague",
    "Zurich",
    "Athens",
    "Riga",
    "Milan",
    "Porto",
]
MONTHS = [
    "January",
    "February",
    "March",
    "April",
    "June",
    "July",
    "August",
    "October",
    "November",
    "December",
]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday"]
COLOURS = ["red", "green", "blue", "orange", "purple", "yellow", "black", "silver", "pink", "brown"]
COUNTRIES = ["Japan", "Brazil", "Canada", "Kenya", "Norway", "India", "Mexico", "Poland", "Chile", "Egypt"]


class Topic(NamedTuple):
    values: list[str]
    bodies: list[str]
    questions: list[str]


TOPICS = {
    "budget": Topic(
        [f"${amount}k" for amount in range(12, 99)],
        ["We asked for {wrong}, and finance approved {right}.", "It comes to {right} now, not {wrong}."],
        ["How large is the {project} budget?", "What budget did {project} end up with?"],
    ),
    "offsite": Topic(
        CITIES,
        ["We booked {right}, since {wrong} was full.", "Forget {wrong}: we meet in {right}."],
        ["Where is the {project} offsite?", "Which city hosts the offsite for {project}?"],
    ),
    "launch": Topic(
        MONTHS,
        ["It moves from {wrong} to {right}.", "We go live in {right}; {wrong} did not work out."],
        ["When is the {project} launch?", "Which month has the launch of {project}?"],
    ),
    "manager": Topic(
        PEOPLE,
        ["{right} takes over from {wrong}.", "{wrong} declined, so {right} will run it."],
        ["Who is the {project} manager?", "Who became manager of {project}?"],
    ),
    "review": Topic(
        DAYS,
        ["See you on {right}, as {wrong} clashed.", "{wrong} is off. We hold it on {right}."],
        ["Which day is the {project} review?", "What day was picked for the review of {project}?"],
    ),
    "logo": Topic(
        COLOURS,
        ["The team chose {right} over {wrong}.", "Nobody liked {wrong}, so it will be {right}."],
        ["What colour is the {project} logo?", "Which colour won for the logo of {project}?"],
    ),
    "pilot": Topic(
        COUNTRIES,
        ["We start in {right}, and {wrong} must wait.", "{wrong} fell through; it runs in {right}."],
        ["Where does the {project} pilot run?", "Which country gets the pilot of {project}?"],
    ),
}


def write_mailbox(path: Path, seed: int = 0) -> dict[str, tuple[str, str]]:
    """Gives a question and its answer for each subject."""
    choose = random.Random(seed)
    pairs = [
        (project, topic) for project in PROJECTS for topic in choose.sample(list(TOPICS), MESSAGES_A_PROJECT)
    ]
    choose.shuffle(pairs)
    path.unlink(missing_ok=True)
    box, asked = mailbox.mbox(path), {}
    for number, (project, name) in enumerate(pairs):
        topic, sender, subject = TOPICS[name], choose.choice(PEOPLE), f"{project} {name}"
        right, wrong = choose.sample(topic.values, 2)
        message = EmailMessage()
        message["From"], message["Subject"] = f"{sender} <{sender.lower()}@example.com>", subject
        message["Date"] = format_datetime(datetime(2026, 1, 5, tzinfo=UTC) + timedelta(hours=9 * number))
        message.set_content(choose.choice(topic.bodies).format(right=right, wrong=wrong))
        box.add(message)
        asked[subject] = choose.choice(topic.questions).format(project=project), right
    box.close()
    return asked
