"""The short cuts in checking numbers and in importing have no side effects."""

import gc
import importlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tfdist.core.quiet import _hiding, _without_garbage_collection
from tfdist.core.spaces import all_finite


@given(arrays(st.sampled_from([np.float16, np.float32, np.float64]), st.sampled_from([(), (0,), (2, 3), (10_001,)])))
@pytest.mark.filterwarnings("error")
def test_the_quick_check_for_finite_numbers_agrees_with_numpy_even_where_squares_overflow(array):
    assert all_finite(array) == np.isfinite(array).all()


@pytest.mark.parametrize("enabled", [True, False])
def test_an_import_leaves_the_garbage_collector_as_it_was(enabled):
    (gc.enable if enabled else gc.disable)()
    try:
        with _without_garbage_collection():
            assert not gc.isenabled()
        assert (gc.isenabled(), gc.get_freeze_count()) == (enabled, 0)
    finally:
        gc.enable()


def test_a_module_that_is_hidden_from_an_import_can_be_imported_afterwards(tmp_path, monkeypatch):
    (tmp_path / "optional_package.py").write_text("ANSWER = 42")
    monkeypatch.syspath_prepend(tmp_path)
    with _hiding(["optional_package", "numpy"]):
        assert importlib.import_module("numpy") is np
        with pytest.raises(ImportError):
            importlib.import_module("optional_package")
    assert importlib.import_module("optional_package").ANSWER == 42
