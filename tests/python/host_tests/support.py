"""Compares a model before, during and after `regard.enable`."""

import torch

import regard


def assert_close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@torch.no_grad()
def compare(model, run, tolerance=2e-4, **backends):
    """Returns what Regard ran."""
    expected = run()
    assert regard.enable(model, **backends) is model
    with regard.record() as calls:
        assert_close(run(), expected, tolerance)
    assert regard.disable(model) is model
    with regard.record() as later:
        assert_close(run(), expected, 0)
    assert not later
    return calls


def masked(calls):
    return sum(call.config.has_mask for call in calls)


def notices(caplog):
    return [record.getMessage() for record in caplog.records if record.name == "regard"]
