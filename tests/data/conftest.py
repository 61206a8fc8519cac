from functools import cache

import pytest

from sharding.files import notes, transport
from sharding.packs.packing import Packing, pack
from tests.data.material import Server, class_folders


@pytest.fixture(autouse=True)
def own_notes_and_short_pauses(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("notes")))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(transport, "RETRY_PAUSES", (0.01, 0.01))
    monkeypatch.setattr(notes, "SETTLED_NS", 0)  # or nothing would be remembered of the files that a test has just made


@pytest.fixture(scope="session")
def photos(real_data):
    """Real ImageNet JPEGs in class folders."""
    return real_data / "imagenet-sample"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Four classes of six training and two test images. Shared, so never changed."""
    return class_folders(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def packed(tmp_path_factory):
    """A pack of a source, made once. Shared, so never changed."""

    @cache
    def make(source, kind, max_side=None):
        if kind == "folder":
            return source
        out = tmp_path_factory.mktemp(kind)
        pack(str(source), out, Packing(kind, max_side))
        return out

    return make


@pytest.fixture
def serve():
    servers = []

    def start(folder, **options):
        servers.append(Server(folder, **options))
        return servers[-1]

    yield start
    for server in servers:
        server.close()
