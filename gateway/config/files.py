"""Reading a YAML file into a checked value, with errors that name the file, the key and a fix."""

import difflib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from gateway.errors import ConfigError

_PACKAGE = Path(__file__).parent.parent
# A wheel carries config.yaml and policies/ inside the package; a checkout has them at its root.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

_COUNTS = {"": 1, "k": 10**3, "m": 10**6}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
# Not 128.000, which is a thousand times more in much of the world.
_QUANTITY = re.compile(r"\s*(?![1-9]\d{0,2}\.\d{3}\s*$)(\d{1,3}(?:[,_\s]\d{3})+|\d+(?:\.\d+)?)\s*([a-z]*)\s*")
# For pydantic's kinds of error whose own words speak of Python.
_PROBLEMS = {
    "missing": "this key is required; add it",
    "model_type": "expected `key: value` lines, indented under it",
    "dict_type": "expected `name:` lines, indented under it",
    "tuple_type": "expected a list, such as [one, two]",
}


def _quantity(value: object, units: Mapping[str, float], example: str) -> object:
    if not isinstance(value, str):
        return value
    found = _QUANTITY.fullmatch(value.lower())
    if not found or found[2] not in units:
        raise ValueError(f"expected a value such as {example}")
    return round(float(re.sub(r"[,_\s]", "", found[1])) * units[found[2]], 6)


def count(value: object) -> object:
    """`128k` is 128,000: of its two readings, the one that cannot overrun a window."""
    return _quantity(value, _COUNTS, "8192 or 128k")


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Tokens = Annotated[int, BeforeValidator(count), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(lambda v: _quantity(v, _SECONDS, "300, 5m or 1h")), Field(gt=0)]
Size = Annotated[int, BeforeValidator(lambda v: _quantity(v, _BYTES, "500MB or 2GiB")), Field(gt=0)]
AnyCase = BeforeValidator(_word)

_TOKENS = TypeAdapter(Tokens)


def parse_tokens(value: int | str | None, name: str) -> int | None:
    """For a number of tokens that is given as an argument, not in a file."""
    try:
        return None if value is None else _TOKENS.validate_python(str(value))
    except ValidationError:
        raise ConfigError(f"{name} {value!r}: expected a number of tokens, such as 8000 or 8k") from None


def suggest(word: str, choices: Iterable[str]) -> str:
    names = sorted(choices)
    close = difflib.get_close_matches(word.lower(), names, 1)
    return f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(names)}"


class Section(BaseModel):
    """A mapping in a file. Keys may be in any letter case, and one left blank takes its default."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: object) -> object:
        if not isinstance(value, dict):
            return {} if value is None else value
        fields = {str(key).strip().lower().replace("-", "_"): item for key, item in value.items()}
        if len(fields) < len(value):
            raise ValueError("a key is given twice, in different spellings; remove one")
        for key in fields:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key '{key}'; {suggest(key, cls.model_fields)}")
        return {key: item for key, item in fields.items() if item is not None}


class _Loader(yaml.SafeLoader):
    """Leaves values as text, for their fields to read: to YAML 1.1 `off` is false, `1.10` is 1.1 and `0100` is 64."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """PyYAML lets the second of two equal keys win in silence."""
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _GivenTwice(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


class _GivenTwice(yaml.MarkedYAMLError):
    pass


S = TypeVar("S", bound=Section)


def read(path: Path, section: type[S]) -> S:
    if (value := _parse(path)) is None:
        raise ConfigError(f"{path}: the file is empty")
    try:
        return section.model_validate(value)
    except ValidationError as error:
        raise ConfigError("\n".join(f"{path}: {_problem(details)}" for details in error.errors())) from None


def _parse(path: Path) -> object:
    try:
        source = path.read_bytes()
        return yaml.load(source, _Loader)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}. {_hint(error, source)}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{path}: it is nested too deeply") from None


def _hint(error: yaml.MarkedYAMLError, source: bytes) -> str:
    if isinstance(error, _GivenTwice):
        return "Remove one."
    if b"```" in source:
        return "Remove the ``` lines around it."
    if "\N{NO-BREAK SPACE}".encode() in source:
        return "The file has non-breaking spaces, as text copied from a web page does. Replace them with plain ones."
    return "Check the indentation (spaces, not tabs), and quote a name that starts with *."


def _problem(error: Mapping[str, Any]) -> str:
    text = _PROBLEMS.get(error["type"]) or error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "literal_error":
        choices = re.findall("'(.+?)'", error["ctx"]["expected"])
        text = f"unknown value; {suggest(str(error['input']), choices)}"
    return f"{'.'.join(map(str, error['loc'])) or 'top level'}: {text}"
