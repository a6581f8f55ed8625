import pytest


@pytest.fixture
def linear_value_model(tf, monkeypatch):
    """Leaves out the hidden layers of the value model that is added to a user's model, which are slow to trace."""
    from tfdist.policy.network import Network

    monkeypatch.setattr(Network, "default_hidden", ())
