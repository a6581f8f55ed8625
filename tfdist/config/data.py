"""The settings for learning from stored decisions, and for deploying a policy to live traffic."""

from __future__ import annotations

import codecs
import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf, PrivateAttr, field_validator, model_validator

from tfdist.config.values import Fraction, Listed, Positive, Section, Word, normal_key

MINARI = "minari:"

READER_VERSION = 2
"""The version of the rules by which tables are read. A run stores it, and resumes by the rules that it began with."""


class TableInMemory:
    """Wraps a pandas or Arrow table, so that a config that holds the table can still be compared and printed."""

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


def _date_order(value: Any) -> str:
    return normal_key(value).replace(" ", "_")


ColumnNames = Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], Listed]


class DataSettings(Section):
    path: Annotated[str | InstanceOf[TableInMemory], BeforeValidator(_location)]
    """A CSV, JSON Lines or Parquet file or folder, a live agent's record, `minari:ID`, or a pandas or Arrow table."""
    columns: dict[str, ColumnNames] = Field(default_factory=dict)
    """Maps each field that tfdist needs, such as `reward`, to your column's name. `observation` may list several."""
    categories: ColumnNames = ()
    """The features whose values are categories though they look like numbers, such as postcodes."""
    encoding: Annotated[str, AfterValidator(_text_encoding)] | None = None
    """The encoding of text files, such as `cp1252`. The default is UTF-8, or UTF-16 after a byte order mark."""
    decimal: Annotated[Literal["point", "comma"], BeforeValidator(_decimal_mark)] | None = None
    """The decimal mark of a file whose numbers could be read in two ways, such as 12.400."""
    date_order: Annotated[Literal["day_first", "month_first"], BeforeValidator(_date_order)] | None = None
    """The order of day and month in a file whose dates could be read in two ways, such as 12/1/2008."""
    _reader_version: int = PrivateAttr(READER_VERSION)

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
        """True if the data is read by the rules of tfdist 0.2, because that release began the run being resumed."""
        return self._reader_version == 1

    @property
    def decimal_mark(self) -> str | None:
        return {"point": ".", "comma": ",", None: None}[self.decimal]

    @property
    def day_first(self) -> bool | None:
        return self.date_order == "day_first" if self.date_order else None

    def with_reader_version(self, version: int) -> DataSettings:
        """Returns a copy of the settings under which tables are parsed by this version of tfdist's parsing rules."""
        copy = self.model_copy()
        copy._reader_version = version
        return copy


class DeploymentSettings(Section):
    mode: Annotated[Literal["direct", "shadow", "gated"], Word] = "gated"
    """Who acts: the newest policy (`direct`), your fallback (`shadow`), or the last to win an A/B test (`gated`)."""
    share: Annotated[Fraction, Field(ge=0.001, le=0.5)] = 0.1
    """The fraction of traffic that tries new policies: half to explore and learn, and half for the A/B test."""
    confidence: Annotated[Fraction, Field(ge=0.5, lt=1)] = 0.95
    """The confidence level of the A/B test that promotes a new policy, corrected for the number of policies tried."""
    block_seconds: Annotated[Positive, Field(ge=0.001)] | None = None
    """The seconds that each policy in an A/B test acts in its turn. Set it if decisions affect each other."""

    @model_validator(mode="before")
    @classmethod
    def _from_mode(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | DeploymentSettings) else {"mode": value}
