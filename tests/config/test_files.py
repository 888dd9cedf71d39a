"""Configuration and policy files: read as people write them, or refused with the file, the key and a fix."""

import codecs
import re

import pytest

from gateway.config.files import SHIPPED
from gateway.config.policy import built_in, load_policy
from gateway.config.routes import Route
from gateway.config.settings import load_config
from gateway.errors import ConfigError

URL = "http://127.0.0.1:9/v1"
CLEAN = f"""\
defaults:
  base_url: {URL}
  policy: dycp
models:
  café:
    context_window: 128000
    cache_ttl: 300
    shadow: true
    price:
      input: 1.25
"""


@pytest.fixture
def load(tmp_path):
    def write_and_load(config, **policies):
        for name, text in {"config": config, **policies}.items():
            (tmp_path / f"{name}.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "config.yaml")

    return write_and_load


def route(line):
    return f"models:\n  m:\n    base_url: {URL}\n    {line}\n"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n\n"),
        f"---\n{CLEAN.rstrip()}",
        CLEAN.replace("dycp", "DYCP").replace("models", "Models").replace("true", "Yes"),
        CLEAN.replace("context_window", "Context-Window"),
        CLEAN.replace("1.25", '"1.25"').replace("300", "5 min"),
        CLEAN.replace(URL, f"{URL}/"),
        CLEAN + "    budget:\naudit:\n",
        *(CLEAN.replace("128000", count) for count in ("128k", "128K", "128,000", "128 000", "0.128M", "0128000")),
    ],
    ids=lambda saved: "",
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(load, saved):
    target = load(saved).target("café")
    assert (target.base_url, target.policy, target.shadow) == (URL, "dycp", True)
    assert (target.context_window, target.cache_ttl, target.price.input, target.budget) == (128_000, 300, 1.25, None)


def test_words_and_names_that_yaml_would_take_for_something_else_stay_as_written(load):
    config = load(f"defaults: {{base_url: {URL}, policy: off}}\nmodels:\n  1.10:\n  no: {{upstream_model: 2027-01-04}}")
    assert (config.target("1.10").policy, config.target("no").model) == ("off", "2027-01-04")


def test_a_merged_key_may_be_overridden(load):
    models = f"models:\n  a: &a {{base_url: {URL}, budget: 1k}}\n  b: &b {{<<: *a, budget: 2k}}\n  c:\n"
    assert load(models + "defaults: {<<: *b}").target("c").budget == 2000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (route("contxt_window: 8k"), "models.m: unknown key 'contxt_window'; did you mean 'context_window'?"),
        (route("colour: red"), "models.m: unknown key 'colour'; choose from api_key_env, base_url"),
        (route("policy: dcyp"), "models.m.policy: unknown policy 'dcyp'; did you mean 'dycp'?"),
        (route("policy: mine.yaml"), "models.m.policy: there is no policy file"),
        (route("budget: plenty"), "models.m.budget: expected a value such as 8192 or 128k"),
        (route("budget: 128.000"), "models.m.budget: expected a value such as 8192 or 128k"),
        (route("budget: true"), "models.m.budget: expected a value such as 8192 or 128k"),
        (route("budget: 0"), "models.m.budget: should be greater than 0"),
        (route("cache_ttl: 1:30"), "models.m.cache_ttl: expected a value such as 300, 5m or 1h"),
        (route("price: 2.5"), "models.m.price: expected `key: value` lines"),
        (route("price: {cache_read: 1}"), "models.m.price.input: this key is required"),
        (route("price: {input: nan}"), "models.m.price.input: should be a finite number"),
        (route("price: {input: 3e-6}"), "models.m.price.input: this looks like a price per token; give dollars per"),
        (route("") + "audit: {retention: 6m}", "audit.retention: '6m' could mean minutes or months; write days"),
        (route("") + "audit: {retention: 6 M}", "could mean minutes or months"),
        (route("") + "audit: {retention: 90}", "audit.retention: '90' has no unit, and could mean seconds or days"),
        (route("") + "audit: {max_size: 500}", "audit.max_size: '500' has no unit, and could mean bytes or mega"),
        (route("") + "store: {max_size: 2}", "store.max_size: '2' has no unit"),
        (route("") + "store: {redis_url: 'redis://a?socket_timeout=2s'}", "`socket_timeout` is a number of seconds"),
        (route(r'policy: "teams\billing.yaml"'), "line 4: a value holds the invisible character U+0008. Between"),
        (route("exclude: a\x1bb"), "it holds the control character U+001B"),
        (route("Base_URL: http://127.0.0.1:8/v1"), "models.m: a key is given twice"),
        (route("base_url: http://127.0.0.1:8/v1"), "line 4: 'base_url' is given twice. Remove one."),
        (route("") + "policies: acm", "policies: expected a list"),
        (route("") + "audit: {output: stdot}", "audit.output: unknown value; did you mean 'stdout'?"),
        (route("") + "default: {}", "top level: unknown key 'default'; did you mean 'defaults'?"),
        (route("") + "defaults: {policy: atuo}", "defaults.policy: unknown policy 'atuo'; did you mean 'auto'?"),
        ("models:\n  m:\n    base_url: localhost:8000", "models.m.base_url: expected a URL such as"),
        ("models:\n  m:\n    budget: 8k", "models.m: say where it goes, with `base_url` or `provider`"),
        ("models: [a, b]", "models: expected `name:` lines"),
        ("defaults: {}", "models: this key is required"),
        ("# To do.\n", "the file is empty"),
        ("models:\n\tm: {}", "spaces, not tabs"),
        ("models:\n  *-mini: {}", "quote a name that starts with *"),
        (f"```yaml\n{CLEAN}```", "Remove the ``` lines"),
        (CLEAN.replace("base_url: ", "base_url:\xa0"), "non-breaking spaces"),
        (route("") + "defaults:\n  policy:\xa0auto", "non-breaking spaces"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("[" * 5000, "nested too deeply"),
        ("models: !!python/name:os.getcwd", "could not determine a constructor"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_in_the_configuration_is_reported_with_the_file_the_key_and_a_fix(load, tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        load(text)
    assert str(raised.value).startswith(str(tmp_path / "config.yaml"))
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("key", "written", "value"),
    [
        ("retention", "90d", 90 * 86_400),
        ("retention", "30 days", 30 * 86_400),
        ("retention", "6min", 360),
        ("retention", "2592000", 30 * 86_400),
        ("max_size", "500 MB", 500 * 10**6),
        ("max_size", "2000000000", 2 * 10**9),
    ],
)
def test_a_limit_on_the_audit_log_that_has_one_reading_is_taken(load, key, written, value):
    assert getattr(load(route("") + f"audit:\n  {key}: {written}").audit, key) == value


@pytest.mark.parametrize("pattern", [r"\bORDER\b", r"ORDER\_ID", r"ORDER-\d+", r"(a)\0"])
def test_a_pattern_that_double_quotes_would_change_is_refused_and_single_quotes_keep_it(load, pattern):
    with pytest.raises(ConfigError, match=r"mine\.yaml, line 2: .*Use single quotes"):
        load(route("policy: mine.yaml"), mine=f'pin:\n  patterns: ["{pattern}"]')
    config = load(route("policy: mine.yaml"), mine=f"pin:\n  patterns: ['{pattern}']")
    assert config.policy("mine").pin.patterns[0].pattern == pattern


def test_mistakes_in_several_keys_are_reported_together(load):
    with pytest.raises(ConfigError, match=r"(?s)models\.m\.budget.*models\.m\.shadow"):
        load(route("budget: x\n    shadow: perhaps"))


@pytest.mark.parametrize("line", ["api_key_env: sk-secret", "api_key: sk-secret", "api_key_env: sk-secret: x"])
def test_a_key_pasted_into_the_file_is_not_repeated_in_the_error(load, line):
    with pytest.raises(ConfigError) as raised:
        load(route(line))
    assert "secret" not in str(raised.value)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"nowhere\.yaml: No such file"):
        load_config(tmp_path / "nowhere.yaml")


def test_the_file_is_the_one_named_then_the_variables_then_the_local_then_the_shipped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WINNOW_CONFIG", raising=False)
    assert load_config().path == SHIPPED / "config.yaml"
    for name in ("config.yaml", "variable.yaml", "named.yaml"):
        (tmp_path / name).write_bytes(CLEAN.encode())
    assert load_config().path.resolve() == tmp_path / "config.yaml"
    monkeypatch.setenv("WINNOW_CONFIG", "variable.yaml")
    assert (load_config().path.name, load_config(tmp_path / "named.yaml").path.name) == ("variable.yaml", "named.yaml")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("algorithm: dcyp", "algorithm: unknown value; did you mean 'dycp'?"),
        ("extends: dycp\ntua: 0.5", "top level: unknown key 'tua'; did you mean 'tau'?"),
        ("extends: amc", "extends: unknown policy 'amc'; did you mean 'acm'?"),
        ("extends: mine.yaml", "extends: the policy extends itself"),
        ("threshold: 75", "threshold: should be less than or equal to 1"),
        ("tau: 0,6", "tau: should be a valid number"),
        ("encoder: {kind: sentence-transformers}", "encoder: kind 'sentence-transformers' needs a `model`"),
        ("pin: {patterns: ['(']}", "pin.patterns.0: should be a valid regular expression"),
        ("", "the file is empty"),
    ],
)
def test_a_mistake_in_a_policy_is_reported_with_its_file_the_key_and_a_fix(load, tmp_path, text, message):
    with pytest.raises(ConfigError) as raised:
        load(route("policy: mine.yaml"), mine=text)
    assert f"{tmp_path / 'mine.yaml'}: {message}" in str(raised.value)


def test_a_policy_keeps_what_it_does_not_change_of_those_it_extends(load, tmp_path):
    config = load(route("policy: mine.yaml"), mine="extends: team.yaml\nbudget: 3k", team="extends: ACM\nthreshold: .5")
    expected = load_policy("acm", tmp_path).model_dump() | {"name": "mine", "budget": 3000, "threshold": 0.5}
    assert config.policy("mine").model_dump() == expected | {"extends": "team.yaml"}


def test_a_policy_file_cannot_take_a_built_in_name(load):
    with pytest.raises(ConfigError, match="another policy is already called 'acm'; rename the file"):
        load(route("policy: acm.yaml"), acm="algorithm: recent")


@pytest.mark.parametrize("name", ["auto", "dycp", "acm", "recent", "off"])
def test_each_algorithm_is_a_built_in_policy_file(name, tmp_path):
    assert built_in()[name] == SHIPPED / "policies" / f"{name}.yaml"
    assert load_policy(name, tmp_path).algorithm == name


def test_the_manuals_example_loads_and_its_table_has_every_route_key(load):
    page = (SHIPPED / "docs" / "configuration.md").read_text(encoding="utf-8")
    assert load(page.split("```yaml")[1].split("```")[0]).target("local").context_window == 32_000
    table = page.split("## Route keys")[1].split("##")[0]
    assert set(re.findall(r"^\| `(\w+)`", table, re.MULTILINE)) == set(Route.model_fields)
