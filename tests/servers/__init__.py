"""Fixtures for real servers, which `make servers` installs. Each listens on 127.0.0.1 only, and reports to nobody."""

import uuid
from contextlib import ExitStack

import pytest

from servers.apps import Datasette, Gitea, Kinto, Localstripe, Meilisearch, OAuthToolkit
from servers.infrastructure import Nginx, PgBouncer, Postgres, Temporal

# Under `--dist loadgroup` a group's tests share one worker, so its servers start once.
# Servers that one test uses together must be in one group.
GROUPS = {
    "postgres": "postgres",
    "temporal": "postgres",
    "gitea": "postgres",
    "kinto": "kinto",
    "meilisearch": "kinto",
    "datasette": "datasette",
    "localstripe": "localstripe",
    "oauth_toolkit": "oauth_toolkit",
}


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    for item in items:
        for group in {GROUPS[name] for name in item.fixturenames if name in GROUPS}:
            item.add_marker(pytest.mark.xdist_group(group))


def _for_the_session(kind):
    @pytest.fixture(scope="session")
    def fixture():
        with kind() as server:
            yield server

    return fixture


postgres = _for_the_session(Postgres)
temporal = _for_the_session(Temporal)
gitea = _for_the_session(Gitea)
kinto = _for_the_session(Kinto)
meilisearch = _for_the_session(Meilisearch)
datasette = _for_the_session(Datasette)
localstripe = _for_the_session(Localstripe)
oauth_toolkit = _for_the_session(OAuthToolkit)


@pytest.fixture
def unique():
    """A name for this test's repository, index or table on a server that other tests use too."""
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def postgres_url(postgres, unique):
    """The `postgresql://` address of an empty database."""
    return postgres.create_database(unique)


@pytest.fixture
def pooled_url(postgres, postgres_url):
    """The same database, through PgBouncer."""
    with PgBouncer(postgres) as pooler:
        yield postgres_url.replace(f":{postgres.port}/", f":{pooler.port}/")


@pytest.fixture
def nginx():
    """Call it with the arguments of `Nginx` to get a running server."""
    with ExitStack() as stack:
        yield lambda *args, **options: stack.enter_context(Nginx(*args, **options))
