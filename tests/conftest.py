import os

import pytest
from hypothesis import HealthCheck, settings

from lknn.gpu.devices import visible_gpus

# Before anything imports Prefect or botocore: no test may call an outside host.
os.environ.update(
    DO_NOT_TRACK="1",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY="false",
    PREFECT_TELEMETRY_ENABLE_RESOURCE_METRICS="false",
    AWS_EC2_METADATA_DISABLED="true",
)
os.environ.pop("PREFECT_API_URL", None)
os.environ.pop("LKNN_DEBUG", None)
if not visible_gpus():
    os.environ["TRITON_INTERPRET"] = "1"

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def own_secrets(tmp_path_factory):
    """The passwords and keys that lknn makes stay out of the user's own folder."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))


@pytest.fixture(scope="session")
def prefect_home(tmp_path_factory):
    """One database for the whole run, since creating it takes half a minute."""
    return str(tmp_path_factory.mktemp("prefect"))
