import gc
import os
import random
import secrets
import signal
from pathlib import Path
from unittest.mock import patch

# On busy cores, BLAS's threads spin while they wait for each other. Children must not inherit the setting.
with patch.dict(os.environ, OPENBLAS_NUM_THREADS="1"):
    import numpy as np

import pytest
from hypothesis import HealthCheck, settings
from in_process import SEED

from tfdist.core.quiet import import_tensorflow, prefer_onednn

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# A shell's background job starts with Ctrl-C ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
os.environ.pop("TF_CONFIG", None)
os.environ["TFDIST_TOKEN"] = secrets.token_hex(16)  # so that no test reads or writes the token in the real home
prefer_onednn()  # whichever test imports TensorFlow, this process then rounds as a command does
gc.set_threshold(20_000, 20, 20)  # scanning TensorFlow's objects would otherwise take a tenth of the time
os.environ.setdefault("SDL_VIDEODRIVER", "dummy")


@pytest.fixture(scope="session")
def tf():
    return import_tensorflow()


@pytest.fixture(scope="module", autouse=True)
def _forgotten_secrets():
    """A secret stays masked for the life of a process, so one file's secrets would hide another's leaks."""
    with patch.dict("tfdist.config.secrets._masks"):
        yield


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Keras draws first weights from the global generators, which must not depend on the tests that ran before."""
    random.seed(SEED)
    np.random.seed(SEED)


def pytest_collection_modifyitems(items):
    for item in items:
        if "slow" in item.path.relative_to(Path(__file__).parent).parts:
            item.add_marker(pytest.mark.slow)
    # The longest files go first, so that the two test processes end together.
    items.sort(key=lambda item: item.path.parent.name not in ("cluster", "training", "live"))
