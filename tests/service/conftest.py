import pytest

from tests.serving import open_client


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def client(store):
    async with open_client(store) as client:
        yield client
