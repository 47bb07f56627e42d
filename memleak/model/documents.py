"""The JSON form of results and other dataclasses, and strict reading of it."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar, get_origin

import cattrs
from cattrs.cols import list_structure_factory, mapping_structure_factory
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from memleak.model.results import SCHEMA, Report, Result
from memleak.system.errors import UsageError, suggest
from memleak.system.files import reading

T = TypeVar("T")
_Hook = Callable[[Any, Any], Any]


def _only(wanted: str, holds: Callable[[Any], bool], hook: _Hook = lambda value, _: value) -> _Hook:
    """Return a hook that refuses other values. cattrs would convert them, and take "40" for 40."""

    def structure(value: Any, kind: Any) -> Any:
        if not holds(value):
            raise ValueError(f"must be {wanted}, not {json.dumps(value, default=repr)[:60]}.")
        return hook(value, kind)

    return structure


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: type(value) in kinds


@functools.cache
def _converter(strict: bool) -> cattrs.Converter:
    converter = cattrs.Converter(forbid_extra_keys=strict)
    # JSON has no numbers for these, and strict parsers reject Python's spelling.
    converter.register_unstructure_hook(float, lambda value: value if math.isfinite(value) else str(value))
    without_output = make_dict_unstructure_fn(Result, converter, output=override(omit=True))
    converter.register_unstructure_hook(Result, without_output)
    number, register = _only("a number", _is(int, float)), converter.register_structure_hook
    register(float, lambda value, _: float(value) if value in ("nan", "inf", "-inf") else number(value, _))
    register(int, _only("a whole number", _is(int)))
    register(bool, _only("true or false", _is(bool)))
    register(str | int, _only("a string or a whole number", _is(str, int)))
    converter.register_structure_hook_func(lambda kind: kind is str, _only("a string", _is(str)))
    containers: list[tuple[Callable[[Any], bool], str, Any, Any]] = [
        (lambda kind: get_origin(kind) is list, "a list", list | tuple, list_structure_factory),
        (lambda kind: get_origin(kind) is dict, "a table", Mapping, mapping_structure_factory),
        (dataclasses.is_dataclass, "a table", dict, make_dict_structure_fn),
    ]
    for applies, wanted, plain, factory in containers:
        converter.register_structure_hook_factory(
            applies,
            lambda kind, *, w=wanted, p=plain, f=factory: _only(
                w, lambda value: isinstance(value, p), f(kind, converter)
            ),
        )
    return converter


def to_plain(value: Any) -> Any:
    """Turn dataclasses into what `json.dumps` takes."""
    return _converter(True).unstructure(value)


def from_plain(kind: type[T], value: Any, *, strict: bool = True) -> T:
    """Build `kind` from JSON or TOML data, and say where a mistake is. `strict` refuses unknown keys."""
    try:
        return _converter(strict).structure(value, kind)
    except cattrs.BaseValidationError as error:
        problem, _, path = cattrs.transform_error(error, format_exception=_explain)[-1].rpartition(" @ $")
        place = re.sub(r"\['(.*?)'\]", r".\1", path).lstrip(".") or "the top level"
        raise UsageError(f"{place} {problem}") from None
    except ValueError as error:
        raise UsageError(f"it {error}") from None


def _explain(error: BaseException, _: object) -> str:
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        key, known = min(error.extra_fields), (field.name for field in dataclasses.fields(error.cl))
        return f"has the unknown key {key!r}. {suggest(key, known)}"
    return "is missing." if isinstance(error, KeyError) else str(error)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for key, value in pairs:
        if key in merged:
            raise ValueError(f"the key {key!r} appears twice")
        merged[key] = value
    return merged


def read_document(path: Path, kind: type[T], *, what: str, schema: int, strict: bool) -> T:
    """Read a versioned JSON file as `kind`. `what` names the sort of file in errors."""
    with reading(path):
        content = path.read_bytes()
    try:
        data = json.loads(content, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        cause = "it has merge conflict markers" if re.search(rb"(?m)^<<<<<<<", content) else error
        raise UsageError(f"{path} is not valid JSON: {cause}.") from None
    found = data.pop("schema", None) if isinstance(data, dict) else None
    if type(found) is not int or found < 1:
        raise UsageError(f"{path} is not a memleak {what}: it has no whole number under 'schema'.")
    if found > schema:
        advice = f"This one reads up to {schema}: upgrade it."
        raise UsageError(f"{path} has schema {found}, from a newer memleak. {advice}")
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
