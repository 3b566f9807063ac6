import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

from flopmeter.core.faults import RAISE_FAULTS
from flopmeter.rules.registry import REGISTRY

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ[RAISE_FAULTS] = "1"  # in child processes too


# Tests whose own programs or expected values need more than torch 2.8 and the transformers of Python 3.10.
NOT_ON_THE_OLDEST = {
    "grouped_mm_with_idle_expert|grouped, short|grouped gradient": "it has no grouped product for CPUs",
    "test_a_sparse_gradient|test_a_products_node": "it does not say whether a saved tensor has hooks",
    r"stays_compiled\[fullgraph": "it cannot compile this model whole",
    "test_muon": "it has no Muon",
    r"recording_and_is_unchanged\[compile": "a meter cannot watch its compiled code op by op",
    r"tracers_see_what_they_see_with_no_meter\[False": "its make_fx records one more detach under any dispatch mode",
    "test_control_flow_that_repeats": "its cond refuses operands that alias",
    "test_products_and_results": "it rounds a few more gradients differently under a dispatch mode",
    "test_an_unchanged_script_equals": "importing its compiler runs two products, which only the script counts",
    r"test_an_eager_step\[(llama|checkpointed)": "its traces give 0.6% more FLOPs outside products",
    r"test_an_indexer_tells.*deepseek_v32": "its transformers needs a mask there",
    "test_a_router_with_options": "its transformers has another LongCat",
}


def pytest_collection_modifyitems(items):
    for item in items:
        for names, reason in NOT_ON_THE_OLDEST.items() if torch.__version__ < "2.9" else ():
            if re.search(names, item.name):
                item.add_marker(pytest.mark.skip(reason=f"torch 2.8: {reason}"))
        if not hasattr(torch.jit, "script") and re.search("torchscript|scripted_submodule", item.name):
            item.add_marker(pytest.mark.skip(reason="this torch has no TorchScript"))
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


@pytest.fixture(scope="session")
def recordings():
    """Other people's measurements from real GPUs, which the project does not hold. See docs/accuracy.md."""
    if not os.environ.get("FLOPMETER_RECORDINGS"):
        pytest.skip("FLOPMETER_RECORDINGS names no folder of recordings")
    return Path(os.environ["FLOPMETER_RECORDINGS"])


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
