"""Certificates are issued again exactly when they must be."""

import dataclasses
import time
from pathlib import Path

import pytest
from cryptography import x509

from hpk.controlplane.folder import create
from hpk.controlplane.pki import Certificate, ensure
from hpk.state.layout import ClusterFolder

AUTHORITY = Certificate("ca", "authority")
SERVER = Certificate("server", "server", "ca", hosts=("login", "192.0.2.1"))


@pytest.fixture
def folder(tmp_path: Path) -> ClusterFolder:
    folder = ClusterFolder(tmp_path / "cluster")
    create(folder)
    ensure(folder, AUTHORITY, 9000)
    ensure(folder, SERVER, 900)
    return folder


def load(folder: ClusterFolder, name: str) -> x509.Certificate:
    return x509.load_pem_x509_certificate(folder.certificate(name).read_bytes())


def test_a_good_one_is_kept_and_due_with_a_third_left(folder: ClusterFolder) -> None:
    before = load(folder, "server")
    assert ensure(folder, SERVER, 900) == before.not_valid_after_utc.timestamp() - 300
    assert load(folder, "server") == before
    assert folder.key("server").stat().st_mode & 0o077 == 0


def test_renewal_keeps_keys_so_that_old_and_new_work_together(folder: ClusterFolder) -> None:
    server, authority = load(folder, "server"), load(folder, "ca")
    ensure(folder, AUTHORITY, 90000)
    assert ensure(folder, SERVER, 9000) > time.time() + 900
    assert load(folder, "ca") != authority
    assert load(folder, "server").public_key() == server.public_key()
    server.verify_directly_issued_by(load(folder, "ca"))
    load(folder, "server").verify_directly_issued_by(authority)


@pytest.mark.parametrize("damaged", ["server.crt", "server.key", "ca.key", ""])
def test_damage_or_a_new_host_brings_a_new_one(folder: ClusterFolder, damaged: str) -> None:
    before = load(folder, "server")
    if damaged:
        (folder.pki / damaged).write_text("-----BEGIN")
    ensure(folder, AUTHORITY, 9000)
    ensure(folder, SERVER if damaged else dataclasses.replace(SERVER, hosts=("login2",)), 900)
    assert load(folder, "server") != before
    load(folder, "server").verify_directly_issued_by(load(folder, "ca"))
