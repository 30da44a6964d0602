"""A real PostgreSQL server on loopback."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest


def _find_bin_directory():
    """Return the directory of initdb, which Debian and Red Hat do not put on PATH."""
    candidates = [*Path("/usr/lib/postgresql").glob("*/bin"), *Path("/usr").glob("pgsql-*/bin")]
    initdb = shutil.which(
        "initdb", path=os.pathsep.join([os.environ["PATH"], *map(str, candidates)])
    )
    if initdb is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL is not installed")
    return Path(initdb).resolve().parent


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class PostgresServer:
    def __init__(self, directory):
        self._bin_directory, self._directory, self.port = (
            _find_bin_directory(),
            directory,
            find_free_port(),
        )
        self._user_options, self._database_count = {}, 0
        if os.geteuid() == 0:  # PostgreSQL cannot run as root.
            nobody = pwd.getpwnam("nobody")
            self._user_options = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(directory, nobody.pw_uid, nobody.pw_gid)
        self._run_program(
            "initdb", "--no-sync", "--auth=trust", "-U", "tiercel", "-E", "UTF8", "--no-locale"
        )

    def _run_program(self, program, *arguments, check=True):
        command = [self._bin_directory / program, "-D", f"{self._directory}/data", *arguments]
        subprocess.run(
            command,
            cwd=self._directory,
            check=check,
            stdout=subprocess.DEVNULL,
            **self._user_options,
        )

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k ''"
        self._run_program("pg_ctl", "start", "-w", "-l", f"{self._directory}/log", "-o", options)

    def stop(self):
        self._run_program("pg_ctl", "stop", "-w", "-m", "fast", check=False)

    def create_database(self):
        """Create an empty database and return its URL."""
        import psycopg

        self._database_count += 1
        server_url = f"postgresql://tiercel@127.0.0.1:{self.port}"
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE test{self._database_count}")
        return f"{server_url}/test{self._database_count}"


@contextmanager
def start_postgresql():
    with tempfile.TemporaryDirectory() as directory:
        server = PostgresServer(directory)
        server.start()
        try:
            yield server
        finally:
            server.stop()
