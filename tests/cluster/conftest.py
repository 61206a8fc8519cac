import pytest

from tests.cluster.pace import METHOD_FILE, Pace
from tests.support import run_tiny


@pytest.fixture
def pace(tmp_path, monkeypatch):
    monkeypatch.setenv("PACE", str(tmp_path / "pace"))
    return Pace(tmp_path / "pace")


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The paced method on two ranks, with no launcher and no interruption."""
    folder = tmp_path_factory.mktemp("uninterrupted") / "run"
    run_tiny(folder, {"method": f"{METHOD_FILE}:Paced"}, ranks=2)
    return folder
