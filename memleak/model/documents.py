"""The JSON form of results and other dataclasses, and strict reading of it."""

import dataclasses
import functools
import json
import math
import types
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from memleak.model.errors import UsageError, suggest
from memleak.model.files import read_text
from memleak.model.results import SCHEMA, Report

T = TypeVar("T")
_TYPE_NAMES = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}
# JSON has no numbers for these, and strict parsers reject Python's spelling.
_NON_FINITE = ("nan", "inf", "-inf")
_hints = functools.cache(get_type_hints)


def to_plain(value: Any) -> Any:
    """Turn dataclasses into what `json.dumps` takes."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {field.name: to_plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return value


def from_plain(kind: type[T], value: Any, where: str = "", *, strict: bool = True) -> T:
    """Build `kind` from parsed JSON, naming the place of any mistake. `strict` refuses unknown keys."""
    return cast(T, _convert(kind, value, where, strict))


def _convert(kind: Any, value: Any, where: str, strict: bool) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        if value is None and type(None) in arguments:
            return None
        exact = type(value) in arguments
        return _convert(type(value) if exact else arguments[0], value, where, strict)
    if origin is Literal:
        _require(value in arguments, where, f"one of {', '.join(arguments)}", value)
        return value
    if origin is list:
        _require(isinstance(value, list), where, "a list", value)
        return [_convert(arguments[0], item, f"{where}[{i}]", strict) for i, item in enumerate(value)]
    if origin is dict:
        _require(isinstance(value, dict), where, "an object", value)
        return {key: _convert(arguments[1], item, f"{where}.{key}", strict) for key, item in value.items()}
    if dataclasses.is_dataclass(kind):
        return _build(kind, value, where, strict)
    if kind is float and value in _NON_FINITE:
        return float(value)
    _require(type(value) is kind or (kind is float and type(value) is int), where, _TYPE_NAMES[kind], value)
    return value


def _build(kind: Any, value: Any, where: str, strict: bool) -> Any:
    _require(isinstance(value, dict), where, "an object", value)
    hints, place = _hints(kind), where.lstrip(".") or "the top level"
    for key in value:
        if strict and key not in hints:
            raise UsageError(f"unknown key {key!r} in {place}. {suggest(key, hints)}")
    for field in dataclasses.fields(kind):
        if field.name not in value and field.default is field.default_factory is dataclasses.MISSING:
            raise UsageError(f"{place} lacks the key {field.name!r}.")
    return kind(**{k: _convert(hints[k], v, f"{where}.{k}", strict) for k, v in value.items() if k in hints})


def _require(holds: bool, where: str, wanted: str, value: Any) -> None:
    if not holds:
        raise UsageError(f"{where.lstrip('.')} must be {wanted}, not {json.dumps(value)[:60]}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged:
            raise ValueError(f"the key {key!r} appears twice")
        merged[key] = value
    return merged


def read_document(path: Path, kind: type[T], *, what: str, schema: int, strict: bool) -> T:
    """Read a versioned JSON file as `kind`. `what` names the sort of file in errors."""
    text = read_text(path)
    try:
        data = json.loads(text, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        cause = "it has merge conflict markers" if "\n<<<<<<<" in f"\n{text}" else error
        raise UsageError(f"{path} is not valid JSON: {cause}.") from None
    found = data.pop("schema", None) if isinstance(data, dict) else None
    if type(found) is not int or found < 1:
        raise UsageError(f"{path} is not a memleak {what}: it has no whole number under 'schema'.")
    if found > schema:
        raise UsageError(
            f"{path} has schema {found}, from a newer memleak. This one reads up to {schema}: upgrade it."
        )
    try:
        return from_plain(kind, data, strict=strict)
    except UsageError as error:
        raise UsageError(f"{path} is not a valid {what}: {error}") from None


def dump_report(report: Report) -> str:
    """Return the report as JSON."""
    return json.dumps({"schema": SCHEMA, **to_plain(report)}, allow_nan=False) + "\n"


def load_report(path: Path) -> Report:
    """Read a saved report. Later releases may add fields within a schema, so unknown ones are passed over."""
    return read_document(path, Report, what="result file", schema=SCHEMA, strict=False)
