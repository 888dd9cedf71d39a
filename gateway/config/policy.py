"""A policy file: an algorithm, its parameters and its components."""

import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from gateway.config.files import SHIPPED, AnyCase, Seconds, Section, Tokens, read, suggest
from gateway.errors import ConfigError

Share = Annotated[float, Field(gt=0, le=1)]


class Component(Section):
    kind: str
    model: str = ""

    @model_validator(mode="after")
    def _model_is_named(self) -> "Component":
        if not self.light and not self.model:
            raise ValueError(f"kind '{self.kind}' needs a `model`")
        return self

    @property
    def light(self) -> bool:
        """Built in, and quick enough for any request."""
        return self.kind in ("static", "extractive", "patterns")


class EncoderChoice(Component):
    kind: Annotated[Literal["static", "sentence-transformers", "remote"], AnyCase] = "static"
    query_prefix: str | None = None
    passage_prefix: str | None = None


class SummariserChoice(Component):
    kind: Annotated[Literal["extractive", "transformers", "remote"], AnyCase] = "extractive"


class EntitiesChoice(Component):
    kind: Annotated[Literal["patterns", "spacy"], AnyCase] = "patterns"


class Pins(Section):
    first: int = Field(default=0, ge=0)
    patterns: tuple[re.Pattern[str], ...] = ()


class ToolRules(Section):
    """Names or globs of the tools whose results always stay, and of those whose results may go at once."""

    keep: tuple[str, ...] = ()
    drop: tuple[str, ...] = ()


class Policy(Section):
    name: str = ""
    extends: str = ""
    algorithm: Annotated[Literal["auto", "dycp", "acm", "recent", "off"], AnyCase] = "auto"
    budget: Tokens | None = None
    pin: Pins = Pins()
    deadline: Seconds = 10.0

    encoder: EncoderChoice = EncoderChoice()
    lexical: bool = True
    summariser: SummariserChoice = SummariserChoice()
    entities: EntitiesChoice = EntitiesChoice()

    tau: float = 0.6
    theta: float = 1.0

    threshold: Share = 0.75
    summary_tokens: Tokens | None = None
    summary_tokens_per_turn: Tokens = 30

    min_history: Tokens = 8000
    recent_tokens: Tokens = 600
    recall_tokens: Tokens | None = None
    ask: bool = True
    tools: ToolRules = ToolRules()

    @cached_property
    def light(self) -> bool:
        return self.encoder.light and self.summariser.light and self.entities.light

    @cached_property
    def fingerprint(self) -> bytes:
        """Plans stored under one version of a policy file are not held under the next."""
        return self.model_dump_json().encode()


def built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted((SHIPPED / "policies").glob("*.yaml"))}


def load_policy(reference: str, folder: Path) -> Policy:
    """`reference` is a built-in policy's name, or the path of a file from `folder`."""
    path = _locate(reference, folder)
    return Policy.model_construct(**{**_fields(path, ()), "name": path.stem.lower()})


def _locate(reference: str, folder: Path) -> Path:
    known = built_in()
    path = folder / Path(reference).expanduser()
    if reference.lower() in known:
        return known[reference.lower()]
    if path.is_file():
        return path.resolve()
    if path.suffix:
        raise ConfigError(f"there is no policy file {path}; its path starts from the file that names it")
    raise ConfigError(f"unknown policy '{reference}'; {suggest(reference, known)} A file's name ends in .yaml")


def _fields(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path in children:
        raise ConfigError(f"{path}: extends: the policy extends itself; name a built-in one")
    policy = read(path, Policy)
    own = {key: getattr(policy, key) for key in policy.model_fields_set}
    if not policy.extends:
        return own
    try:
        parent = _locate(policy.extends, path.parent)
    except ConfigError as error:
        raise ConfigError(f"{path}: extends: {error}") from None
    return {**_fields(parent, (*children, path)), **own}
