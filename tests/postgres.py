"""A private PostgreSQL server on a free loopback port, with an optional standby or pooler."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "not-for-printing"


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def execute_sql(url, statement):
    """Run `statement` on a new connection, and return any rows."""
    import psycopg

    with psycopg.connect(url, autocommit=True, client_encoding="UTF8") as connection:
        cursor = connection.execute(statement)
        return cursor.fetchall() if cursor.description else []


class Postgres:
    def __init__(self, directory, primary=None):
        self.directory = directory
        self.port = find_free_port()
        self._data = directory / "data"
        self._user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
        (directory / "password").write_text(PASSWORD)
        if self._user:
            for path in (directory, directory / "password"):
                shutil.chown(path, self._user)
        if primary:
            self._run("pg_basebackup", "-R", "--no-sync", "-c", "fast", "-d", primary.url())
            return
        options = ["--no-sync", "-U", "pdscore", "-A", "scram-sha-256", "-E", "UTF8"]
        self._run("initdb", *options, "--pwfile", directory / "password")

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "start", "--wait", "-l", self.directory / "log", "-o", options)

    def stop(self):
        """Stop as in a crash, so that the next start recovers from the write-ahead log."""
        if (self._data / "postmaster.pid").exists():
            self._run("pg_ctl", "stop", "--wait", "--mode", "immediate")

    def promote(self):
        self._run("pg_ctl", "promote", "--wait")

    def demote(self):
        """Make a stopped server start as a standby."""
        (self._data / "standby.signal").touch()

    def url(self, database="postgres"):
        return f"postgresql://pdscore:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def create_database(self, encoding="UTF8"):
        name = f"ledger_{uuid.uuid4().hex}"
        execute_sql(
            self.url(), f"CREATE DATABASE {name} ENCODING {encoding} LOCALE 'C' TEMPLATE template0"
        )
        return self.url(name)

    @contextmanager
    def start_pgbouncer(self, url):
        """Yield the URL of database `url` behind PgBouncer, in transaction mode."""
        port, settings = find_free_port(), self.directory / "pgbouncer.ini"
        (self.directory / "users").write_text(f'"pdscore" "{PASSWORD}"')
        settings.write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = scram-sha-256\nauth_file = {self.directory / 'users'}\n"
            "pool_mode = transaction\ndefault_pool_size = 2\nserver_round_robin = 1\n"
        )
        command = [shutil.which("pgbouncer") or "/usr/sbin/pgbouncer", "--quiet", settings]
        with subprocess.Popen(command, user=self._user, cwd=self.directory) as process:
            try:
                while not _is_listening(port):
                    assert process.poll() is None, "PgBouncer did not start"
                    time.sleep(0.02)
                yield url.replace(f":{self.port}/", f":{port}/")
            finally:
                process.terminate()

    def _run(self, program, *arguments):
        debian_paths = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{program}"))
        command = [debian_paths[-1] if debian_paths else program, "-D", self._data, *arguments]
        subprocess.run(
            command, user=self._user, cwd=self.directory, stdout=subprocess.DEVNULL, check=True
        )


@contextmanager
def start_postgres(primary=None):
    """Start a server, which is a standby of `primary` if that is set."""
    with tempfile.TemporaryDirectory(prefix="pdscore-postgres-") as directory:
        server = Postgres(Path(directory), primary)
        server.start()
        try:
            yield server
        finally:
            server.stop()
