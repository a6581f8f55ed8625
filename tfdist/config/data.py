"""The settings for learning from stored decisions, and for putting a policy in front of real ones."""

from __future__ import annotations

import codecs
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, PrivateAttr, field_validator, model_validator

from tfdist.config.values import Fraction, Listed, Positive, Section, Word, normal_key

MINARI = "minari:"


class TableInMemory:
    """Holds a pandas or Arrow table in a config, which can then be compared and printed like any other."""

    def __init__(self, table: Any) -> None:
        self.table = table

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TableInMemory) and self.table is other.table

    def __hash__(self) -> int:
        return id(self.table)

    def __repr__(self) -> str:
        return f"the {type(self.table).__name__}"


def _location(value: Any) -> str | TableInMemory:
    if isinstance(value, TableInMemory):
        return value
    if hasattr(value, "columns") and hasattr(value, "shape"):
        return TableInMemory(value)
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"expected a path, minari:ID, or a pandas or Arrow table, but got {value!r:.100}")
    text = os.fspath(value).strip()
    return MINARI + text[len(MINARI) :].strip() if text.lower().startswith(MINARI) else text


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
        return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
    except LookupError:
        raise ValueError(f"{name!r} is not known; expected an encoding such as utf-8, cp1252 or shift_jis") from None


def _decimal_mark(value: Any) -> Any:
    return {".": "point", ",": "comma"}.get(value, value.strip().lower()) if isinstance(value, str) else value


ColumnNames = Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], Listed]


class DataSettings(Section):
    path: Annotated[str | InstanceOf[TableInMemory], BeforeValidator(_location)]
    """A record, a CSV, JSON Lines or Parquet file, a folder of those, `minari:ID`, or a pandas or Arrow table."""
    columns: dict[str, ColumnNames] = Field(default_factory=dict)
    """The table's own name for each column that tfdist reads. For `observation`, it may be a list of columns."""
    categories: ColumnNames = ()
    """The features whose values are categories though they look like numbers, such as postcodes."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """The encoding of a text file, such as `cp1252`. Unless it is set, a file is UTF-8, or UTF-16 with its mark."""
    decimal: Annotated[Literal["point", "comma"], BeforeValidator(_decimal_mark)] | None = None
    """The decimal mark of a file whose numbers could be read in two ways, such as 12.400."""
    _as_release_0_2: bool = PrivateAttr(False)

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | DataSettings) else {"path": value}

    @field_validator("columns", mode="before")
    @classmethod
    def _read_columns(cls, value: Any) -> Any:
        is_mapping = isinstance(value, Mapping)
        return {normal_key(key): name for key, name in value.items() if name is not None} if is_mapping else value

    @property
    def as_release_0_2(self) -> bool:
        """True if the files, columns and streams are found as release 0.2 found them, for a run that it began."""
        return self._as_release_0_2

    def for_run_of_release_0_2(self) -> DataSettings:
        copy = self.model_copy()
        copy._as_release_0_2 = True
        return copy


class DeploymentSettings(Section):
    mode: Annotated[Literal["direct", "shadow", "gated"], Word] = "gated"
    """Who decides: the newest policy, the fallback, or an incumbent that a candidate must be shown to beat."""
    share: Annotated[Fraction, Field(ge=0.001, le=0.5)] = 0.1
    """The fraction of traffic that is used for trials. Half of it goes to learning, and half to the comparison."""
    confidence: Annotated[Fraction, Field(ge=0.5, lt=1)] = 0.95
    """The least chance that no candidate is promoted unless it is better, however many are tried."""
    block_seconds: Annotated[Positive, Field(ge=0.001)] | None = None
    """Try candidates in blocks of this much time from the start, where you know that decisions affect each other."""

    @model_validator(mode="before")
    @classmethod
    def _from_mode(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | DeploymentSettings) else {"mode": value}
