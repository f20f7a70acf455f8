import hashlib
from unittest.mock import Mock

import pytest

from compass.errors import RateLimited, Unauthorized, UsageError
from deployments.config import RateLimits
from deployments.ingress import auth
from deployments.ingress.auth import (
    KEYS_ENV,
    KEYS_FILE_ENV,
    NAMED_KEYS_ENV,
    NAMED_KEYS_FILE_ENV,
    ApiKeys,
    Tenant,
)
from deployments.ingress.rate_limiter import RateLimiter


@pytest.fixture(autouse=True)
def clear_keys(monkeypatch):
    for variable in (KEYS_ENV, KEYS_FILE_ENV, NAMED_KEYS_ENV, NAMED_KEYS_FILE_ENV):
        monkeypatch.delenv(variable, raising=False)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "example.org", ""])
def test_without_keys_only_loopback_is_served(host):
    assert {
        ApiKeys(loopback).authenticate_tenant("Bearer any")
        for loopback in ("127.0.0.1", "::1", "localhost")
    } == {Tenant("", "")}
    with pytest.raises(UsageError, match="only with API keys"):
        ApiKeys(host)


def test_keys_come_from_both_sources_and_a_file_can_change(monkeypatch, tmp_path):
    (file := tmp_path / "keys").write_bytes(b"\xef\xbb\xbfthree \r\n\r\n# four\r\n")
    monkeypatch.setenv(KEYS_ENV, "one, two")
    monkeypatch.setenv(KEYS_FILE_ENV, str(file))
    keys = ApiKeys("0.0.0.0")
    assert len({keys.authenticate_tenant(f"bearer {key}") for key in ("one", "two", "three")}) == 3
    file.write_text("five")
    keys.reload_keys()
    for invalid in ("", "Bearer", "Bearer three", "Bearer # four", "Basic one", "Bearer é"):
        with pytest.raises(Unauthorized):
            keys.authenticate_tenant(invalid)


@pytest.mark.parametrize("content", [b"", b"# one\n", b"# one, Jos\xe9\n", "#".encode("utf-16")])
def test_a_file_with_no_key_rejects_every_request(monkeypatch, tmp_path, content):
    (file := tmp_path / "keys").write_text("one\n")
    monkeypatch.setenv(KEYS_FILE_ENV, str(file))
    reloaded = ApiKeys("127.0.0.1")
    file.write_bytes(content)
    reloaded.reload_keys()
    for keys in (reloaded, ApiKeys("0.0.0.0")):
        for authorization in ("Bearer one", "Bearer ", ""):
            with pytest.raises(Unauthorized, match="Every request is rejected"):
                keys.authenticate_tenant(authorization)
    file.write_text("one\n")
    reloaded.reload_keys()
    assert reloaded.authenticate_tenant("Bearer one").id


@pytest.mark.parametrize("variable", [KEYS_ENV, NAMED_KEYS_ENV])
def test_an_empty_variable_does_not_disable_authentication(monkeypatch, variable):
    monkeypatch.setenv(variable, " ")
    with pytest.raises(UsageError, match="contains no key"):
        ApiKeys("127.0.0.1")


def test_unnamed_sources_never_parse_a_name(monkeypatch, tmp_path):
    (file := tmp_path / "keys").write_text("billing:two\nbilling three\n")
    monkeypatch.setenv(KEYS_ENV, "support:one")
    monkeypatch.setenv(KEYS_FILE_ENV, str(file))
    keys = ApiKeys("0.0.0.0")
    for key in ("support:one", "billing:two", "billing three"):
        expected = Tenant(hashlib.sha256(key.encode()).hexdigest(), "")
        assert keys.authenticate_tenant(f"Bearer {key}") == expected
    for key in ("one", "two", "three"):
        with pytest.raises(Unauthorized):
            keys.authenticate_tenant(f"Bearer {key}")


def test_rotating_a_named_key_keeps_its_tenant(monkeypatch, tmp_path):
    (file := tmp_path / "keys").write_text("# comment\nsupport: old:key==\n")
    monkeypatch.setenv(KEYS_ENV, "support,one")
    monkeypatch.setenv(NAMED_KEYS_ENV, "support:one, billing:two")
    monkeypatch.setenv(NAMED_KEYS_FILE_ENV, str(file))
    keys = ApiKeys("0.0.0.0")
    tenant = keys.authenticate_tenant("Bearer old:key==")
    file.write_text("support:new\n")
    keys.reload_keys()
    assert tenant.name == "support"
    assert {keys.authenticate_tenant(f"Bearer {key}") for key in ("new", "one")} == {tenant}
    assert len({keys.authenticate_tenant(f"Bearer {k}").id for k in ("new", "two", "support")}) == 3
    for key in ("old:key==", "support:new", "billing"):
        with pytest.raises(Unauthorized):
            keys.authenticate_tenant(f"Bearer {key}")


@pytest.mark.parametrize("entry", ["secret==", ":secret", "secret:", "é:secret", "b:secret-1"])
def test_an_invalid_named_entry_is_reported_without_its_text(monkeypatch, tmp_path, entry):
    monkeypatch.setenv(NAMED_KEYS_ENV, f"a:secret-1,{entry}")
    with pytest.raises(UsageError, match=f"Entry 2 of {NAMED_KEYS_ENV}") as error:
        ApiKeys("127.0.0.1")
    (file := tmp_path / "keys").write_text("a:revoked\n")
    monkeypatch.setenv(NAMED_KEYS_ENV, "a:secret-1")
    monkeypatch.setenv(NAMED_KEYS_FILE_ENV, str(file))
    monkeypatch.setattr(auth, "logger", logger := Mock())
    keys = ApiKeys("127.0.0.1")
    file.write_text(f"a:valid\n\n{entry}\n")
    keys.reload_keys()
    keys.reload_keys()
    [log_call] = logger.error.mock_calls
    assert f"Line 3 of {NAMED_KEYS_FILE_ENV}" in str(log_call)
    assert "secret" not in f"{log_call} {error.value}"
    assert keys.authenticate_tenant("Bearer valid").name == "a"
    for key in ("revoked", entry, entry.partition(":")[2]):
        with pytest.raises(Unauthorized):
            keys.authenticate_tenant(f"Bearer {key}")


def test_an_unreadable_file_keeps_only_its_own_keys(monkeypatch, tmp_path):
    (unnamed_file := tmp_path / "unnamed").write_text("one")
    (named_file := tmp_path / "named").write_text("a:revoked")
    monkeypatch.setenv(KEYS_FILE_ENV, str(unnamed_file))
    monkeypatch.setenv(NAMED_KEYS_FILE_ENV, str(named_file))
    keys = ApiKeys("0.0.0.0")
    unnamed_file.unlink()
    named_file.write_text("")
    with pytest.raises(FileNotFoundError):
        keys.reload_keys()
    assert keys.authenticate_tenant("Bearer one").id
    with pytest.raises(Unauthorized):
        keys.authenticate_tenant("Bearer revoked")


def test_rate_limits_are_per_tenant():
    limiter, (first, second, third) = RateLimiter(), map(Tenant, "abc")
    limiter.configure_rates(RateLimits(requests_per_minute=2, tokens_per_minute=100), {})
    for tenant in (first, first, second):
        limiter.admit_request(tenant)
    limiter.record_tokens(second, 500)
    for tenant, unit in ((first, "2 requests"), (second, "100 tokens")):
        with pytest.raises(RateLimited, match=unit) as error:
            limiter.admit_request(tenant)
        assert 0 < error.value.retry_after_s <= 60
    limiter.admit_request(third)


def test_a_name_overrides_only_the_rates_that_it_sets():
    limiter, tenant = RateLimiter(), Tenant.from_name("support")
    default = RateLimits(requests_per_minute=1, tokens_per_minute=100)
    limiter.configure_rates(default, {"support": RateLimits(requests_per_minute=None)})
    for _ in range(3):
        limiter.admit_request(tenant)
    limiter.record_tokens(tenant, 500)
    with pytest.raises(RateLimited, match="100 tokens"):
        limiter.admit_request(tenant)
