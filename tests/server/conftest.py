from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.serving import serving
from tests.tiny import open_engine, tiny_tokenizer


@pytest.fixture(scope="package")
def served(w0):
    """An engine that the tests share, and leave as they found it."""
    with open_engine(w0, tokenizer=tiny_tokenizer()) as engine:
        yield engine


@pytest.fixture(scope="package")
def http(served):
    with serving(served) as client:
        yield client


@pytest.fixture
def background():
    pool = ThreadPoolExecutor(4)
    yield pool.submit
    pool.shutdown(wait=False)
