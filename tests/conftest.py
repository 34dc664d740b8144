import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def reference() -> Path:
    """The folder of reference cases whose data may not be copied into this project."""
    folder = os.environ.get("BAYES_HMM_REFERENCE_DATA")
    if not folder:
        pytest.skip("BAYES_HMM_REFERENCE_DATA is not set")
    return Path(folder)
