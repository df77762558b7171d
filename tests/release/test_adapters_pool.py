"""The adapters of the gateway's pool and key checks."""

import importlib

import pytest


def test_quotas_take_any_consumer():
    with pytest.warns(DeprecationWarning, match="is now"):
        quota, keys = (importlib.import_module(f"petalgate.access.{name}") for name in ("quota", "keys"))

        class Job(quota.Consumer):
            prompt_tokens = 3
            usage = (3, 4)

        quotas, key, job = quota.Quotas(), keys.Key("digest", "name", admin=False), Job()
        quotas.open(key, consumer=job)
        quotas.close(key, consumer=job, now=0)
    assert quotas.unsaved == {"digest": (1, 3, 4)}
