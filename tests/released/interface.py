"""Lists the names that the user docs show, one to a line. At each release: python tests/released/interface.py

That only adds to interface.txt. A line leaves it only with an upgrade step in CHANGELOG.md.
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import tfdist
from tfdist.cli import parsers
from tfdist.config.algorithms import BUILT_IN
from tfdist.config.policies import PolicySettings, SelfPlaySettings
from tfdist.config.sections import SECTIONS, Range
from tfdist.config.values import Schedule, Section
from tfdist.config.writing import plain
from tfdist.core.events import Episode, Event, RunHandle, Saved, Update
from tfdist.core.quiet import import_tensorflow
from tfdist.offline.estimation import Estimate
from tfdist.policy.policy import Actor
from tfdist.sweeps.results import SweepResult, Trial

PINNED = Path(__file__).with_name("interface.txt")
ROOT = PINNED.parents[2]
NOT_FOR_USERS = ("architecture.md", "contributing.md")
INTERNAL = {"Episode.match"}


def function(name, value):
    yield name
    for position, parameter in enumerate(p for p in inspect.signature(value).parameters.values() if p.name != "self"):
        kind = parameter.kind.description
        where = f"{kind} {position}" if kind.startswith("positional") else kind
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({parameter.name}{default}) {where}"


def members(name, kind):
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__bases__)
    if dataclasses.is_dataclass(kind):
        fields = [field.name for field in dataclasses.fields(kind)]
        yield from (f"{name}.{field}" for field in fields if f"{kind.__name__}.{field}" not in INTERNAL)
    if issubclass(kind, Event):
        yield f"{name}.run"
    for member, value in vars(kind).items():
        is_constructor = member == "__init__" and kind in (tfdist.Agent, tfdist.Chief)
        if is_constructor or member == "__enter__" or not member.startswith("_"):
            if isinstance(value, property):
                yield f"{name}.{member}"
            elif callable(getattr(kind, member)):
                yield from function(f"{name}.{member}", getattr(kind, member))


def python():
    import_tensorflow()
    from tfdist.policy.distributions import Distribution

    named = {f"tfdist.{name}": getattr(tfdist, name) for name in tfdist.__all__}
    named |= {f"tfdist.returns.{name}": getattr(tfdist.returns, name) for name in tfdist.returns.__all__}
    named |= {
        f"<{kind.__name__}>": kind
        for kind in (Actor, Distribution, Episode, Estimate, RunHandle, Saved, SweepResult, Trial, Update)
    }  # handed out
    for name, value in named.items():
        yield from function(name, value) if inspect.isfunction(value) else [name]
        if inspect.isclass(value) and value is not tfdist.Config:
            yield from members(name, value)
    yield from (f"tfdist.Agent.{name}" for name in tfdist.Agent.__annotations__)


def commands():
    for command, parser in parsers()[1].items():
        positional = [action for action in parser._actions if not action.option_strings]
        yield from (f"tfdist {command} argument {i}: {action.metavar}" for i, action in enumerate(positional))
        for action in parser._actions:
            for flag in action.option_strings if action.dest != "help" else ():
                yield f"tfdist {command} {flag}, default {action.default}"
                yield from (f"tfdist {command} {flag} {choice}" for choice in action.choices or ())


def keys():
    sections = {"": tfdist.Config, "<schedule>.": Schedule, **{f"{key}.": kind for key, kind in SECTIONS.items()}}
    sections |= {f"algorithm({name}).": settings for name, (settings, _) in BUILT_IN.items()}
    sections |= {"<policy>.": PolicySettings, "self_play.": SelfPlaySettings, "<range>.": Range}
    for prefix, section in sections.items():
        for key, field in section.model_fields.items():
            default = None if field.is_required() else field.get_default(call_default_factory=True)
            is_group = isinstance(default, Section) and not isinstance(default, Schedule)
            yield f"key {prefix}{key}" + ("" if default is None or is_group else f" = {json.dumps(plain(default))}")


def current():
    return {*python(), *commands(), *keys()}


def documented(lines, root=ROOT):
    """Those whose last name, such as an argument's or a key's, is a word of the README or the user docs."""
    pages = [root / "README.md", *root.glob("docs/*.md"), *root.glob("docs/examples/*.py")]
    words = {word for page in pages if page.name not in NOT_FOR_USERS for word in re.findall(r"\w+", page.read_text())}
    names = {line: re.findall(r"\w+", re.split(r" ?=|\) |,| is a | argument ", line)[0])[-1] for line in lines}
    return {line for line, name in names.items() if name in words or name.startswith("__")}


def pinned():
    return set(PINNED.read_text().splitlines())


if __name__ == "__main__":
    PINNED.touch()
    PINNED.write_text("".join(f"{line}\n" for line in sorted(pinned() | documented(current()))))
