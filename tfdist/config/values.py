"""The base class of each group of settings, and the types of their values, such as schedules and addresses."""

from __future__ import annotations

import importlib
import os
import re
import sys
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from difflib import get_close_matches
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_serializer, model_validator

from tfdist.core.ambiguity import point_advice
from tfdist.core.errors import ConfigError

DEFAULT_STEPS = 200_000


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number, but got {str(value).lower()}")
    if isinstance(value, str):
        try:
            number = Decimal(value.strip())
        except InvalidOperation:
            hint = "; write thousands as 200_000, and decimals with a point" if re.search(r"\d", value) else ""
            raise ValueError(f"expected a number, but got {value!r}{hint}") from None
        if not number.is_finite() or number.adjusted() > 30:
            raise ValueError(f"expected a finite number, but got {value!r}")
        return int(number) if number == int(number) else float(number)
    return value.item() if hasattr(value, "item") else value


def _amount(value: Any) -> Any:
    """Parses a number that may be large. Raises ValueError for text such as 200.000, whose point is ambiguous."""
    if isinstance(value, str) and (advice := point_advice(value.strip())):
        raise ValueError(advice)
    return _number(value)


def _whole(value: Any) -> Any:
    number = _amount(value)
    if isinstance(number, float) and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", str(number)):
        raise ValueError(f"expected a whole number, but got {number}; for thousands, write {round(number * 1000)}")
    return number


Number = BeforeValidator(_number)
Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])

Count = Annotated[int, Field(gt=0, lt=2**62), BeforeValidator(_whole)]
Whole = Annotated[int, Field(ge=0, lt=2**62), BeforeValidator(_whole)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_amount)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_amount)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), Number]
Fraction = Annotated[float, Field(ge=0, le=1), Number]
Address = Annotated[str, AfterValidator(lambda text: join_address(*split_address(text)))]


def normal_key(key: Any) -> str:
    """Returns a setting's key in lower case, with underscores for hyphens."""
    return str(key).strip().lower().replace("-", "_")


def read_switch(value: Any) -> bool | None:
    """Returns the meaning of a boolean, or of a word such as `yes` or `off`. Any other value gives None."""
    word = str(value).strip().lower() if isinstance(value, bool | str) else None
    return True if word in ("true", "yes", "on") else False if word in ("false", "no", "off") else None


def suggestion(name: str, known: Any) -> str:
    """Returns the advice for an unknown name: "did you mean" the nearest known name, or else a list of them all."""
    nearest = get_close_matches(name, list(known), n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"expected one of {', '.join(known)}"


class Section(BaseModel):
    """The base class of each group of settings. Keys ignore letter case, and a blank value means the default."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, validate_default=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        items = [(normal_key(key), value) for key, value in data.items()]
        return {key: value for key, value in items if key not in cls.model_fields or not _is_blank(value)}


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


class Schedule(Section):
    """A value that moves in a straight line from `start` to `end`, then stays. A number is a constant."""

    start: NonNegative
    """The schedule's value at step 0."""
    end: NonNegative
    """The value once the schedule is over."""
    fraction: Annotated[Fraction, Field(gt=0)] | None = None
    """The schedule's length, as a share of the run's `steps`. It lasts the whole run unless set."""
    steps: Count | None = None
    """The schedule's length, in steps."""

    @model_validator(mode="after")
    def _one_length(self) -> Schedule:
        if self.fraction is not None and self.steps is not None:
            raise ValueError("a schedule takes fraction or steps, not both")
        return self

    @model_serializer
    def _short_form(self) -> Any:
        if self.start == self.end:
            return self.start
        return {key: value for key, value in self if value is not None}

    def at(self, step: int, total_steps: int | None) -> float:
        """Returns the scheduled value at env step `step` of a run that lasts `total_steps` steps.

        If `total_steps` is None, `fraction` refers to a run of the default length, and a schedule that has no length of
        its own stays at `start`.
        """
        whole = total_steps or (DEFAULT_STEPS if self.fraction else float("inf"))
        length = self.steps or whole * (self.fraction or 1.0)
        return self.start + (self.end - self.start) * min(step / length, 1.0)


def _scheduled(value: Any) -> Any:
    if isinstance(value, Mapping | Schedule):
        return value
    if callable(value):
        raise ValueError("expected a number or {start: ..., end: ...}; a Keras schedule goes in algorithm.optimizer")
    number = _number(value)
    if not isinstance(number, int | float) or not 0 <= number < float("inf"):
        raise ValueError(f"expected a number from 0 up, or {{start: ..., end: ...}}, but got {value!r}")
    return {"start": number, "end": number}


Scheduled = Annotated[Schedule, BeforeValidator(_scheduled)]


def schedule(start: float, end: float | None = None, fraction: float | None = None) -> Schedule:
    return Schedule(start=start, end=start if end is None else end, fraction=fraction)


def split_address(address: str) -> tuple[str, int]:
    """Returns the host and the port of HOST:PORT, where an IPv6 host is in brackets. Raises ValueError otherwise."""
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError(f"expected HOST:PORT, such as localhost:2222, but got {address!r}")
    return host.strip("[]"), int(port)


def read_address(text: Any) -> str:
    """Returns a user's HOST:PORT in its standard form, or raises a `ConfigError`."""
    try:
        return join_address(*split_address(str(text)))
    except ValueError as error:
        raise ConfigError(str(error)) from None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def import_module(name: str) -> Any:
    """Imports a module that a config names. The working directory is importable."""
    if os.getcwd() not in sys.path and "" not in sys.path:
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def import_object(reference: str) -> Any:
    """Imports and returns the object that `module:name` or `module:Class.name` refers to."""
    module, _, path = reference.partition(":")
    found = import_module(module)
    for name in path.split("."):
        if not hasattr(found, name):
            public = [known for known in dir(found) if not known.startswith("_")]
            raise ImportError(f"{module} has no {path!r}; {suggestion(name, public[:40])}")
        found = getattr(found, name)
    return found


def describe(value: Any) -> str:
    """Returns the `module:name` of a Python object in a config. The name is the same in every process."""
    if isinstance(value, str):
        return value
    value = getattr(value, "func", value)  # a functools.partial
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"
