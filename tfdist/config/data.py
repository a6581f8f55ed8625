"""The settings for learning from stored decisions, and for putting a policy in front of real ones."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from tfdist.config.values import Fraction, Listed, Positive, Section, Word, normal_key

MINARI = "minari:"


def _location(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"expected the path of a table or a record, or minari:ID, but got {value!r:.100}")
    text = os.fspath(value).strip()
    return MINARI + text[len(MINARI) :].strip() if text.lower().startswith(MINARI) else text


class DataSettings(Section):
    path: Annotated[str, BeforeValidator(_location)]
    """A live agent's record, a Parquet or CSV file, a folder of those, or `minari:ID`."""
    columns: dict[str, Annotated[tuple[Annotated[str, BeforeValidator(str)], ...], Listed]] = Field(
        default_factory=dict
    )
    """The table's own name for each column that tfdist reads. For `observation`, it may be a list of columns."""

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | DataSettings) else {"path": value}

    @field_validator("columns", mode="before")
    @classmethod
    def _read_columns(cls, value: Any) -> Any:
        is_mapping = isinstance(value, Mapping)
        return {normal_key(key): name for key, name in value.items() if name is not None} if is_mapping else value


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
