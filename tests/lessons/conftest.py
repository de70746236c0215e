import pytest

from tests.conftest import unavailable
from tools import jupyterlab


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not jupyterlab.find_chromium():
        unavailable("needs Chromium on PATH, or its path in TRAINKIT_CHROMIUM")
    home = tmp_path_factory.mktemp("lab")
    with jupyterlab.server(home / "lessons", home) as server:
        yield server | {"folder": home / "lessons"}


@pytest.fixture
def page(server):
    try:
        with jupyterlab.browser() as page:
            yield page
    finally:
        jupyterlab.shut_down_kernels(server)
