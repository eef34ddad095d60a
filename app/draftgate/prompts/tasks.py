"""What to ask for, so that no two prompts ask the same."""

from random import Random

_PEOPLE = (
    "a ferry pilot", "a beekeeper", "two rival bakers", "a night nurse", "a retired judge",
    "a mapmaker", "a piano tuner", "a young shepherd", "a customs officer", "a travelling dentist",
    "a glassblower",
)  # fmt: skip
_EVENTS = (
    "a flood", "a lost letter", "an eclipse", "a long strike", "a wedding", "an old debt",
    "a hard winter", "a stranger's visit", "a fire at the market", "an election", "a shipwreck",
    "a sudden fortune",
)  # fmt: skip
_PROGRAMS = (
    "a command-line tool", "a SQLite-backed store", "an HTTP service", "a scheduler",
    "a file parser", "a search index", "a report generator", "a simulator", "an event log",
    "a validation library",
)  # fmt: skip
_SUBJECTS = (
    "library loans", "train timetables", "chess games", "weather readings", "invoices", "recipes",
    "parking permits", "lab samples", "music playlists", "warehouse stock", "exam grades",
    "tide tables",
)  # fmt: skip
_SUFFIXES = ("_v2", "_old", "_impl", "_safe", "_next", "_core")


def story(random: Random) -> str:
    return (
        f"Now for something else. Tell a long story about {random.choice(_PEOPLE)} and "
        f"{random.choice(_EVENTS)}, in at least two thousand words. Begin with the first scene."
    )


def program(random: Random) -> str:
    return (
        f"Now write a long, complete Python program: {random.choice(_PROGRAMS)} for "
        f"{random.choice(_SUBJECTS)}, with classes and tests. Answer with code only."
    )


def edit(random: Random, block: str) -> str:
    return (
        f"```\n{block}\n```\n\nRepeat this last block in full, with {random.choice(_SUFFIXES)} "
        "added to the first name that it defines and all else unchanged. "
        "Answer with the block only."
    )


def chore(random: Random) -> str:
    """For an agent with tools."""
    return (
        f"This repository is {random.choice(_PROGRAMS)} for {random.choice(_SUBJECTS)}. Read its "
        "modules, say what could go wrong in them, and write a module of tests for that."
    )
