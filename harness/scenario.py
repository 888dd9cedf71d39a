"""The project and the tasks of the long session that real coding agents are put through."""

import random
from pathlib import Path

TASKS = (
    "Learn how this project sets its rates, and survey the first modules.",
    "Survey the second group of modules, and never touch the vendor folder.",
    "Survey the last group, then raise the night surcharge to nineteen.",
)
LAST_TASK = "Say in one line what you changed."
# The files that are read for each task, about 2,500 tokens each.
MODULES = [[f"parts/part_{16 * task + number:02}.py" for number in range(16)] for task in range(len(TASKS))]
# The last task ends with short rounds, as a real one ends with test runs.
MODULES[-1] += [f"small/small_{number:02}.py" for number in range(14)]

SKILL_RULE = "Release notes are written in the passive voice, and signed by the harbour master."
NESTED_RULE = "Amounts in this folder are whole cents, never floats."
ERRAND = "Find out which module is the oldest, and report back."
FINDING = "The oldest module is part_00, which dates from the spring."
SUMMARY = "The modules were surveyed and the night surcharge was raised."
RATES = "billing/rates.py"
OLD_LINE = "NIGHT_SURCHARGE_CENTS = 1200  # charged after ten in the evening"
NEW_LINE = "NIGHT_SURCHARGE_CENTS = 1900  # charged after ten in the evening"
# It makes a skill or a rules file as bulky as the results that are stubbed.
FILLER = "".join(f"- Point {number} of the house style is to be kept in mind at all times.\n" for number in range(60))

_NOUNS = ("crate", "pallet", "invoice", "route", "depot", "driver", "parcel", "customs", "tariff", "manifest")
_VERBS = ("weigh", "label", "audit", "merge", "split", "price", "delay", "count", "store", "track")


def write_project(sandbox, skills, rules):
    """`skills` is the folder where the client looks for skills, and `rules` its name for a rules file."""
    front = "---\nname: release-notes\ndescription: How release notes are written here.\n---\n"
    sandbox.write(f"{skills}/release-notes/SKILL.md", f"{front}{FILLER}{SKILL_RULE}\n{FILLER}")
    sandbox.write(f"billing/{rules}", f"{FILLER}{NESTED_RULE}\n{FILLER}")
    sandbox.write(RATES, f"{module('day_rates', 25)}\n{OLD_LINE}\n{module('night_rates', 25)}")
    for paths in MODULES:
        for path in paths:
            sandbox.write(path, module(Path(path).stem, 60 if path.startswith("parts") else 2))


def module(name, functions):
    """Python source of about 40 tokens a function, in which no line of code repeats another module's."""
    rng = random.Random(name)
    parts = [f'"""The {name} module."""\n']
    for number in range(functions):
        noun = rng.choice(_NOUNS)
        parts.append(
            f"\ndef {rng.choice(_VERBS)}_{name}_{number}({noun}, limit={rng.randrange(1000)}):\n"
            f"    total = {noun}.{rng.choice(_NOUNS)}_size * {rng.randrange(10**5)} + {rng.randrange(10**5)}\n"
            f"    return min(total, limit + {rng.randrange(10**6)})\n"
        )
    return "\n".join(parts)
