"""Issues keys and certificates, and only those that are missing, damaged, wrong or near their end."""

import contextlib
import datetime
import ipaddress

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from hpk.base.frozen import frozen
from hpk.state.files import write_atomically
from hpk.state.layout import ClusterFolder

AUTHORITY_LIFETIME = 20 * 365 * 86400
BACKDATING = datetime.timedelta(hours=1)  # other nodes' clocks may lag

PrivateKey = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey


@frozen
class Certificate:
    name: str  # of its files
    common_name: str
    issuer: str = ""  # an authority has none
    group: str = ""
    hosts: tuple[str, ...] = ()  # a client has none
    rsa: bool = False


def ensure_key(folder: ClusterFolder, name: str, *, use_rsa: bool = False) -> PrivateKey:
    with contextlib.suppress(FileNotFoundError, ValueError):
        data = folder.key(name).read_bytes()
        stored = serialization.load_pem_private_key(data, None, unsafe_skip_rsa_key_validation=True)  # it is our own
        if isinstance(stored, PrivateKey):
            return stored
    key = rsa.generate_private_key(65537, 2048) if use_rsa else ec.generate_private_key(ec.SECP256R1())
    form = serialization.PrivateFormat.TraditionalOpenSSL
    pem = key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())
    write_atomically(folder.key(name), pem, durable=True)
    return key


def ensure(folder: ClusterFolder, wanted: Certificate, lifetime: int, margin: float = 0) -> float:
    """Returns the time at which it needs renewing; with less than `margin` seconds to that, it is renewed now.

    Keys are kept, so a reader never sees a certificate and a key that do not match, and what an authority signed
    stays valid after the authority is renewed.
    """
    key = ensure_key(folder, wanted.name, use_rsa=wanted.rsa)
    issuer = _load(folder, wanted.issuer) if wanted.issuer else None
    current, now = _load(folder, wanted.name), datetime.datetime.now(datetime.UTC)
    if not (current and _fits(current, wanted, key, issuer)) or _due(current, lifetime) <= now.timestamp() + margin:
        signer = ensure_key(folder, wanted.issuer) if issuer else key
        builder = _builder(wanted, key, signer).issuer_name(issuer.subject if issuer else _subject(wanted))
        builder = builder.not_valid_before(now - BACKDATING).not_valid_after(now + datetime.timedelta(seconds=lifetime))
        current = builder.sign(signer, hashes.SHA256())
        pem = current.public_bytes(serialization.Encoding.PEM)
        write_atomically(folder.certificate(wanted.name), pem, durable=True)
    return _due(current, lifetime)


def _due(certificate: x509.Certificate, lifetime: int) -> float:
    return certificate.not_valid_after_utc.timestamp() - lifetime / 3


def _load(folder: ClusterFolder, name: str) -> x509.Certificate | None:
    try:
        return x509.load_pem_x509_certificate(folder.certificate(name).read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _fits(current: x509.Certificate, wanted: Certificate, key: PrivateKey, issuer: x509.Certificate | None) -> bool:
    try:
        current.verify_directly_issued_by(issuer or current)
        hosts = current.extensions.get_extension_for_class(x509.SubjectAlternativeName).value if wanted.hosts else ()
    except (ValueError, TypeError, InvalidSignature, x509.ExtensionNotFound):
        return False
    return current.public_key() == key.public_key() and set(hosts) >= set(map(_host, wanted.hosts))


def _builder(wanted: Certificate, key: PrivateKey, signer: PrivateKey) -> x509.CertificateBuilder:
    authority = not wanted.issuer
    usage = x509.KeyUsage(
        digital_signature=True,
        key_encipherment=wanted.rsa,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    builder = (
        x509.CertificateBuilder(serial_number=x509.random_serial_number())
        .subject_name(_subject(wanted))
        .public_key(key.public_key())
        .add_extension(x509.BasicConstraints(ca=authority, path_length=None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()), critical=False)
    )
    if wanted.hosts:
        names = x509.SubjectAlternativeName(map(_host, dict.fromkeys(wanted.hosts)))
        builder = builder.add_extension(names, critical=False)
    purpose = ExtendedKeyUsageOID.SERVER_AUTH if wanted.hosts else ExtendedKeyUsageOID.CLIENT_AUTH
    return builder if authority else builder.add_extension(x509.ExtendedKeyUsage([purpose]), critical=False)


def _subject(wanted: Certificate) -> x509.Name:
    parts = (NameOID.ORGANIZATION_NAME, wanted.group), (NameOID.COMMON_NAME, wanted.common_name)
    return x509.Name([x509.NameAttribute(kind, value) for kind, value in parts if value])


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
