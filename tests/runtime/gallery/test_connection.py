"""Which server and schema a URL selects. Every connection goes to a real server on loopback."""

import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from support.postgres import LocalServer

from edgereid import EdgeReidError

pytest.importorskip("psycopg", reason="needs the postgres extra")


@pytest.fixture(autouse=True)
def isolate_libpq_environment(monkeypatch, tmp_path):
    for name in ("HOST", "HOSTADDR", "SERVICE", "SSLMODE", "SSLROOTCERT", "OPTIONS", "TARGETSESSIONATTRS"):
        monkeypatch.delenv(f"PG{name}", raising=False)
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A directory with two CAs, and a certificate for 127.0.0.1 that is signed by the first."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    directory = tmp_path_factory.mktemp("certificates")
    signing = "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"
    for name, options in [("ca", ""), ("other-ca", ""), ("server", signing)]:
        command = f"""openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}
            -keyout {name}.key -out {name}.crt {options}"""
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory


@pytest.fixture(scope="module")
def tls_server(server, certificates):
    with closing(LocalServer(tls_files=[certificates / "server.crt", certificates / "server.key"])) as started_server:
        yield started_server


@pytest.fixture
def non_loopback_tls_url(tls_server):
    """127.1 is 127.0.0.1 in a short form, which gets the defaults of a remote host."""
    return tls_server.url().replace("127.0.0.1", "127.1")


@pytest.mark.parametrize("query", ["", "?sslrootcert=system", "?sslrootcert={certificates}/other-ca.crt"])
def test_untrusted_server_certificate_is_refused(non_loopback_tls_url, certificates, open_gallery, query):
    with pytest.raises(EdgeReidError, match=r"certificate verify failed.*sslrootcert=FILE"):
        open_gallery(non_loopback_tls_url + query.format(certificates=certificates))


def test_certificate_for_another_host_is_refused(non_loopback_tls_url, certificates, open_gallery):
    with pytest.raises(EdgeReidError, match=r"does not match host name.*Use a host name"):
        open_gallery(
            f"{non_loopback_tls_url.replace('127.1', 'localhost')}"
            f"?sslmode=verify-full&sslrootcert={certificates}/ca.crt"
        )


@pytest.mark.parametrize("source", ["url", "PGSSLROOTCERT", "SSL_CERT_FILE", "home", "system directory", "unverified"])
def test_trusted_server_certificate_is_accepted(non_loopback_tls_url, certificates, open_gallery, monkeypatch, source):
    ca_path = certificates / "ca.crt"
    query = {"url": f"?sslrootcert={ca_path}", "unverified": "?sslmode=require"}.get(source, "")
    if source == "home":
        (Path.home() / ".postgresql").mkdir()
        shutil.copy(ca_path, Path.home() / ".postgresql" / "root.crt")
    elif source == "system directory":  # as on Ubuntu 22.04, which has no default CA file
        shutil.copy(ca_path, Path.home() / "ca-certificates.crt")
        monkeypatch.setenv("SSL_CERT_FILE", str(Path.home() / "missing"))
        monkeypatch.setenv("SSL_CERT_DIR", str(Path.home()))
    elif not query:
        monkeypatch.setenv(source, str(ca_path))
    assert open_gallery(non_loopback_tls_url + query).people() == []


def test_multi_host_url_skips_standby_and_writes_to_primary(tls_server, open_gallery, vectors):
    open_gallery(tls_server.url(database := tls_server.create_database())).add("first", vectors[0])
    with closing(LocalServer(primary=tls_server)) as standby:
        assert standby.execute("SELECT pg_is_in_recovery()") == [(True,)]
        assert open_gallery(f"{standby.url(database)}?target_session_attrs=any").names() == {"first": 1}
        gallery = open_gallery(standby.url(database, port=f"{standby.port},127.0.0.1:{tls_server.port}"))
        gallery.add("second", vectors[1])
        tls_server.execute(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = '{database}'")
        gallery.add("third", vectors[2])
        assert tls_server.execute("SELECT count(*) FROM edgereid.people", database) == [(3,)]
        with pytest.raises(EdgeReidError, match="target_session_attrs=any"):
            open_gallery(standby.url(database))


@pytest.mark.parametrize("option", ["-csearch_path%3Dshop", "-c%20SEARCH_PATH%3Dshop,edgereid", "--search-path%3Dshop"])
def test_search_path_of_another_schema_is_refused(server, url, open_gallery, option):
    with pytest.raises(EdgeReidError, match=r"search_path=shop.*separate database"):
        open_gallery(f"{url}?options={option}")
    assert server.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'edgereid'", server.database) == []


def test_search_path_in_environment_is_refused_unless_url_overrides_it(url, open_gallery, monkeypatch):
    monkeypatch.setenv("PGOPTIONS", "-c search_path=shop")
    with pytest.raises(EdgeReidError, match="PGOPTIONS"):
        open_gallery(url)
    assert open_gallery(f"{url}?options=-csearch_path%3Dedgereid").people() == []
