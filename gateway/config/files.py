"""Finding shipped files, and reading YAML into checked values with errors that name the file, the key and a fix."""

import difflib
import re
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError, model_validator

from gateway.errors import ConfigError

_PACKAGE = Path(__file__).parent.parent
# A wheel carries config.yaml and policies/ inside the package; a checkout has them at its root.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

_COUNTS = {"": 1, "k": 10**3, "m": 10**6}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "day": 86400, "days": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
# Not 128.000, which is a thousand times more in much of the world.
_AMBIGUOUS = r"[1-9]\d{0,2}\.\d{3}\s*$"
_NUMBER = r"\d{1,3}(?:[,_\s]\d{3})+|\d+(?:\.\d+)?"
_QUANTITY = re.compile(rf"\s*(?!{_AMBIGUOUS})(?P<number>{_NUMBER})\s*(?P<unit>[a-z]*)\s*")
# What YAML makes of \b, \_ and the like between double quotes. Tabs and line breaks mean the same to a pattern.
_ESCAPED = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\xa0\u2028\u2029]")
_USE_SINGLE_QUOTES = "Between double quotes YAML reads a backslash itself. Use single quotes, as in '\\bORDER\\b'."
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}".encode()
_USE_PLAIN_SPACES = "The file has non-breaking spaces, as text from a web page does. Replace them with plain ones."
# For pydantic's kinds of error whose own words speak of Python.
_PROBLEMS = {
    "missing": "this key is required; add it",
    "model_type": "expected `key: value` lines, indented under it",
    "dict_type": "expected `name:` lines, indented under it",
    "tuple_type": "expected a list, such as [one, two]",
}


def packaged(package: str, *path: str) -> Path:
    """A data file of another package, found without importing it: that is slow, and has side effects."""
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise ConfigError(f"The package {package} is missing. Reinstall winnow-gateway.")
    return Path(spec.origin).parent.joinpath(*path)


def _split(text: str, units: Mapping[str, float], example: str) -> tuple[float, str]:
    """The amount in the smallest unit, and the unit that it was written in."""
    found = _QUANTITY.fullmatch(text.lower())
    if not found or found["unit"] not in units:
        raise ValueError(f"expected a value such as {example}")
    number = float(re.sub(r"[,_\s]", "", found["number"]))
    return round(number * units[found["unit"]], 6), found["unit"]


def parse_count(value: object) -> object:
    """`128k` is 128,000: of its two readings, the one that cannot overrun a window."""
    return _split(value, _COUNTS, "8192 or 128k")[0] if isinstance(value, str) else value


def _seconds(value: object) -> object:
    return _split(value, _SECONDS, "300, 5m or 1h")[0] if isinstance(value, str) else value


def _lifetime(value: object) -> object:
    """What is older gets deleted, so nothing that may mean days or months is taken for seconds or minutes."""
    if not isinstance(value, str):
        return value
    seconds, unit = _split(value, _SECONDS, "90d or 12h")
    if unit == "m":
        raise ValueError(f"'{value}' could mean minutes or months; write days, as in 180d, or minutes, as in 6min")
    if not unit and seconds < _SECONDS["d"]:
        raise ValueError(f"'{value}' has no unit, and could mean seconds or days; write {value}d for days")
    return seconds


def _size(value: object) -> object:
    if not isinstance(value, str):
        return value
    size, unit = _split(value, _BYTES, "500MB or 2GiB")
    if not unit and size < _BYTES["mb"]:
        raise ValueError(f"'{value}' has no unit, and could mean bytes or megabytes; write {value}MB for megabytes")
    return size


def _word(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


Tokens = Annotated[int, BeforeValidator(parse_count), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
Lifetime = Annotated[float, BeforeValidator(_lifetime), Field(gt=0)]
Size = Annotated[int, BeforeValidator(_size), Field(gt=0)]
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
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _GivenTwice(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        found = _ESCAPED.search(node.value) if node.style == '"' else None
        if found:
            problem = f"a value holds the invisible character U+{ord(found[0]):04X}"
            raise _Escaped(problem=problem, problem_mark=node.start_mark)
        return node


class _GivenTwice(yaml.MarkedYAMLError):
    pass


class _Escaped(yaml.MarkedYAMLError):
    pass


S = TypeVar("S", bound=Section)


def read(path: Path, section: type[S]) -> S:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    value = _parse(path, source)
    if value is None:
        raise ConfigError(f"{path}: the file is empty")
    try:
        return section.model_validate(value)
    except ValidationError as error:
        problems = [_problem(details) for details in error.errors()]
        if _NO_BREAK_SPACE in source:
            problems.append(_USE_PLAIN_SPACES)
        raise ConfigError("\n".join(f"{path}: {problem}" for problem in problems)) from None


def _parse(path: Path, source: bytes) -> object:
    try:
        return yaml.load(source, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}. {_hint(error, source)}") from None
    except yaml.reader.ReaderError as error:
        if error.encoding == "unicode":
            raise ConfigError(f"{path}: it holds the control character U+{error.character:04X}. Remove it.") from None
        raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{path}: it is nested too deeply") from None


def _hint(error: yaml.MarkedYAMLError, source: bytes) -> str:
    if isinstance(error, _GivenTwice):
        return "Remove one."
    if isinstance(error, _Escaped) or "escape" in str(error.problem):
        return _USE_SINGLE_QUOTES
    if b"```" in source:
        return "Remove the ``` lines around it."
    if _NO_BREAK_SPACE in source:
        return _USE_PLAIN_SPACES
    return "Check the indentation (spaces, not tabs), and quote a name that starts with *."


def _problem(error: Mapping[str, Any]) -> str:
    text = _PROBLEMS.get(error["type"]) or error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] == "literal_error":
        choices = re.findall("'(.+?)'", error["ctx"]["expected"])
        text = f"unknown value; {suggest(str(error['input']), choices)}"
    return f"{'.'.join(map(str, error['loc'])) or 'top level'}: {text}"
