import os

import pytest

WHOLE = bool(os.environ.get("GANNET_CI_WHOLE"))


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with GANNET_CI_WHOLE=1")
    config.addinivalue_line("markers", "release: runs only when asked for by -m release")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "release" in item.keywords and config.option.markexpr != "release":
            item.add_marker(pytest.mark.skip(reason="it checks a release: use -m release"))
        elif "slow" in item.keywords and not WHOLE:
            item.add_marker(pytest.mark.skip(reason="it is slow: set GANNET_CI_WHOLE=1"))
