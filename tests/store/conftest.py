from contextlib import closing

import pytest

from tests.support.postgresql import start_postgresql
from tiercel.settings import Settings
from tiercel.store.database import Database


@pytest.fixture(scope="package")
def postgresql():
    with start_postgresql() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def settings(request, tmp_path):
    url = (
        "" if request.param == "sqlite" else request.getfixturevalue("postgresql").create_database()
    )
    return Settings(home=str(tmp_path / "home"), database_url=url)


@pytest.fixture
def database(settings):
    with closing(Database(settings)) as database:
        yield database
