import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from flopmeter.rules.registry import REGISTRY

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def apart_from_the_users_files(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOPMETER_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("FLOPMETER_DEVICES", raising=False)
        yield


@pytest.fixture(scope="session")
def unavailable():
    """Skips for want of something from outside, except in CI, which must provide it."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture
def pretrained(unavailable):
    def load(auto_class, name):
        try:
            return auto_class.from_pretrained(name)
        except OSError as error:
            unavailable(f"{name} could not be downloaded: {error}")

    return load


@pytest.fixture
def own_rules():
    """Forgets the rules that a test adds."""
    REGISTRY.load()
    before = dict(REGISTRY.added)
    yield
    REGISTRY.added = before
    REGISTRY.revision += 1
