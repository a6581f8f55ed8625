"""Writes the tables of docs/config.md from the schema: python tests/support/config_page.py"""

import json
from pathlib import Path

from tfdist.config import algorithms, schema
from tfdist.config.policies import PolicySettings, SelfPlaySettings
from tfdist.config.sections import SECTIONS, Range
from tfdist.config.values import Schedule, Section
from tfdist.config.writing import plain

PAGE = Path(__file__).resolve().parents[2] / "docs/config.md"
MARK = "<!-- The rest is written by tests/support/config_page.py. -->\n"


def shown(field):
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if default is None or (isinstance(default, Section) and not isinstance(default, Schedule)):
        return ""
    return f"`{json.dumps(plain(default))}`".replace('"', "")


def table(title, section):
    rows = [f"| `{key}` | {shown(field)} | {field.description} |" for key, field in section.model_fields.items()]
    return "\n".join([f"## {title}", "", "| Key | Default | Meaning |", "|---|---|---|", *rows])


def algorithm_table():
    """One row a setting, with the default of each algorithm that has it."""
    defaults, meanings = {}, {}
    for name, (settings, _) in algorithms.BUILT_IN.items():
        for key, field in settings.model_fields.items():
            defaults.setdefault(key, {}).setdefault(shown(field) or "unset", []).append(name)
            fields = (base.model_fields.get(key) for base in settings.__mro__ if issubclass(base, Section))
            meanings.setdefault(key, {}).setdefault(
                next(one.description for one in fields if one and one.description), name
            )
    rows = []
    for key in list(defaults)[1:]:
        cell = "<br>".join(f"{', '.join(names)}: {value}" for value, names in defaults[key].items())
        said = [text if len(meanings[key]) == 1 else f"{name}: {text}" for text, name in meanings[key].items()]
        rows.append(f"| `{key}` | {cell} | {' '.join(said)} |")
    return "\n".join(
        [
            "## `algorithm`",
            "",
            "| Key | Algorithms that have it, and their defaults | Meaning |",
            "|---|---|---|",
            *rows,
        ]
    )


def render():
    tables = [table("Top level", schema.Config), algorithm_table()]
    tables += [table(f"`{key}`", section) for key, section in SECTIONS.items()]
    tables += [table("Each of `policies`", PolicySettings), table("`self_play`", SelfPlaySettings)]
    tables += [table("A range in `sweep.space`", Range), table("A schedule", Schedule)]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n\n".join(tables) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
