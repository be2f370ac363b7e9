"""A real PostgreSQL server on loopback, and a TCP proxy that injects network faults."""

import os
import secrets
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil


def find_postgres_bin_directory():
    """Returns the directory of PostgreSQL's server programs, which Debian keeps off the PATH, or None."""
    initdb_path = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return initdb_path and Path(initdb_path).resolve().parent


class LocalServer:
    """A server with a temporary data directory and a password. Its settings are PostgreSQL's defaults.

    With `primary`, it is a streaming standby of that server. With `tls_files`, a certificate and its key, it has TLS.
    """

    def __init__(self, primary=None, tls_files=()):
        self._directory, self.password = Path(tempfile.mkdtemp(prefix="edgereid-postgres-")), secrets.token_hex(8)
        self._user = "nobody" if os.geteuid() == 0 else None  # it refuses to run as root
        (self._directory / "password").write_text(self.password)
        if self._user:
            shutil.chown(self._directory, self._user)
        if primary:
            self.password = primary.password
            command = "pg_basebackup", "--no-sync", "--checkpoint=fast", "--write-recovery-conf", "-d", primary.url()
        else:
            command = "initdb", "--no-sync", "-E", "UTF8", "-U", "edge", "-A", "scram-sha-256", "--pwfile=password"
        if self._start_postgres_program(*command).wait():
            raise RuntimeError((self._directory / "log").read_text())
        self._ssl = "on" if tls_files else "off"
        for source, name in zip(tls_files, ("server.crt", "server.key"), strict=False):
            (target := shutil.copyfile(source, self._directory / "data" / name)).chmod(0o600)
            if self._user:
                shutil.chown(target, self._user)
        with socket.create_server(("127.0.0.1", 0)) as probe_socket:
            self.port = probe_socket.getsockname()[1]
        self.start()

    def url(self, database="postgres", port=None):
        return f"postgresql://edge:{self.password}@127.0.0.1:{port or self.port}/{database}"

    def execute(self, statement, database="postgres"):
        import psycopg

        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def create_database(self):
        self.execute(f"CREATE DATABASE {(name := f'site_{secrets.token_hex(4)}')}")
        return name

    def start(self):
        import psycopg

        self._process = self._start_postgres_program(
            "postgres", "-h", "127.0.0.1", "-p", str(self.port), "-k", "", f"--ssl={self._ssl}"
        )
        while self._process.poll() is None:
            with suppress(psycopg.OperationalError):
                return self.execute("SELECT 1")
            time.sleep(0.05)
        raise RuntimeError((self._directory / "log").read_text())

    def list_processes(self):
        parent = psutil.Process(self._process.pid)
        return [parent, *parent.children()]

    def kill(self):
        """Terminates all of its processes with SIGKILL."""
        psutil.Process(self._process.pid).suspend()  # so that it forks no more
        processes = self.list_processes()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self._process.wait()
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                while process.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)

    def close(self):
        import signal

        self._process.send_signal(signal.SIGQUIT)  # an immediate shutdown that frees shared memory
        self._process.wait()
        shutil.rmtree(self._directory)

    def _start_postgres_program(self, program, *arguments):
        with (self._directory / "log").open("ab") as log:
            command = [find_postgres_bin_directory() / program, "-D", "data", *arguments]
            return subprocess.Popen(command, cwd=self._directory, user=self._user, stdout=log, stderr=log)


class FaultInjectingProxy:
    """A test double for an unreliable network, which forwards its own port to `server_port`."""

    def __init__(self, server_port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port, self._server_port = self._listener.getsockname()[1], server_port
        self.is_black_hole = False  # while set, any connection that carries data stays open but stops forwarding
        self.drops_next_commit_response = False  # forwards the next COMMIT of a write, then sets `is_black_hole`
        self.stalled_ports = set()  # the client ports of the connections that have stopped forwarding
        self._sockets = [self._listener]
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def close(self):
        for open_socket in self._sockets:
            with suppress(OSError):
                open_socket.shutdown(socket.SHUT_RDWR)
            open_socket.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, (_, client_port) = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets += [client, server]
                for ends in ((client, server), (server, client)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._forward_data, args=(*ends, client_port), daemon=True).start()

    def _forward_data(self, source, target, client_port):
        is_writing = False
        with suppress(OSError):
            while data := source.recv(65536):
                if self.is_black_hole:
                    self.stalled_ports.add(client_port)
                    return
                is_writing = b"ROW EXCLUSIVE" in data if b"BEGIN" in data else is_writing
                if self.drops_next_commit_response and is_writing and b"COMMIT\0" in data:
                    self.drops_next_commit_response, self.is_black_hole = False, True
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)
