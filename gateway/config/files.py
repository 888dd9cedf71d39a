"""Reading a YAML file into a checked value, with errors that name the file, the key and a fix."""

import difflib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from gateway.errors import ConfigError

_PACKAGE = Path(__file__).parent.parent
# A wheel carries config.yaml and policies/ inside the package; a checkout has them at its root.
SHIPPED = _PACKAGE / "shipped" if (_PACKAGE / "shipped").is_dir() else _PACKAGE.parent

_COUNTS = {"": 1, "k": 10**3, "m": 10**6}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_BYTES = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
_QUANTITY = re.compile(r"\s*(\d{1,3}(?:[,_ ]\d{3})+|\d+(?:\.\d+)?)\s*([a-z]*)\s*")


def _quantity(value: object, units: Mapping[str, float], example: str) -> object:
    if not isinstance(value, str | bool):
        return value
    found = _QUANTITY.fullmatch(str(value).lower())
    if not found or found[2] not in units:
        raise ValueError(f"expected a value such as {example}")
    return round(float(re.sub("[,_ ]", "", found[1])) * units[found[2]], 6)


def count(value: object) -> object:
    """`128k` is 128,000: of its two readings, the one that cannot overrun a window."""
    return _quantity(value, _COUNTS, "8192 or 128k")


def _word(value: object) -> object:
    """YAML reads a bare `off` as false."""
    return "off" if value is False else value.strip().lower() if isinstance(value, str) else value


Tokens = Annotated[int, BeforeValidator(count), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(lambda v: _quantity(v, _SECONDS, "300, 5m or 1h")), Field(gt=0)]
Size = Annotated[int, BeforeValidator(lambda v: _quantity(v, _BYTES, "500MB or 2GiB")), Field(gt=0)]
AnyCase = BeforeValidator(_word)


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
    """PyYAML lets the second of two equal keys win in silence."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


S = TypeVar("S", bound=Section)


def read(path: Path, section: type[S]) -> S:
    try:
        return section.model_validate(yaml.load(path.read_bytes(), _Loader))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "Check the indentation (spaces, not tabs), and quote a name that starts with *."
        raise ConfigError(f"{path}{line}: {error.problem}. {hint}") from None
    except yaml.YAMLError:
        raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    except ValidationError as error:
        problems = [(".".join(map(str, e["loc"])), e["msg"].removeprefix("Value error, ")) for e in error.errors()]
        raise ConfigError("\n".join(f"{path}: {key or 'top level'}: {text}" for key, text in problems)) from None
