"""The deployment's two certificate authorities: one for HTTPS, and one for RPC between roles."""

import ipaddress
import secrets
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from typing import Literal, cast

import sqlalchemy as sa
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tiercel.store.database import Database
from tiercel.store.schema import authorities

_CA_VALIDITY_DAYS = 20 * 365
_MAX_CLOCK_SKEW = timedelta(hours=1)
_PEM = serialization.Encoding.PEM


def generate_private_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def encode_private_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def encode_public_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.public_key().public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo)


class CertificateAuthority:
    def __init__(self, database: Database, name: Literal["https", "link"]) -> None:
        """Load the CA `name`, generating it if absent. "link" is the RPC CA's stored name."""
        query = sa.select(authorities).filter_by(name=name)
        with database.begin_config_change() as connection:
            if not connection.execute(query).first():
                connection.execute(authorities.insert().values(name=name, **_generate_ca(name)))
            row = connection.execute(query).one()
        self.certificate_pem: bytes = row.certificate.encode()
        self._subject = x509.load_pem_x509_certificate(self.certificate_pem).subject
        key = serialization.load_pem_private_key(row.private_key.encode(), None)
        self._private_key = cast(ec.EllipticCurvePrivateKey, key)

    def issue_certificate(
        self, public_key: bytes, common_name: str, validity_days: float, hosts: Iterable[str] = ()
    ) -> bytes:
        """Return a PEM certificate: for a server if `hosts` is given, otherwise for a client."""
        key = cast(ec.EllipticCurvePublicKey, serialization.load_pem_public_key(public_key))
        names = list(map(_make_general_name, hosts))
        extended_usage = (
            ExtendedKeyUsageOID.SERVER_AUTH if names else ExtendedKeyUsageOID.CLIENT_AUTH
        )
        builder = _create_builder(
            _make_subject(common_name), key, validity_days, is_ca=False
        ).issuer_name(self._subject)
        builder = builder.add_extension(x509.ExtendedKeyUsage([extended_usage]), critical=False)
        if names:
            builder = builder.add_extension(x509.SubjectAlternativeName(names), critical=False)
        return _sign_certificate(builder, self._private_key)

    def issue_identity(
        self, common_name: str, validity_days: float, hosts: Iterable[str] = ()
    ) -> bytes:
        """Generate a private key. Return its certificate followed by the key, in PEM."""
        key = generate_private_key()
        return self.issue_certificate(
            encode_public_key(key), common_name, validity_days, hosts
        ) + encode_private_key(key)


def _generate_ca(name: str) -> dict[str, str]:
    key, subject = (
        generate_private_key(),
        _make_subject(f"Tiercel {name} CA {secrets.token_hex(4)}"),
    )
    builder = _create_builder(subject, key.public_key(), _CA_VALIDITY_DAYS, is_ca=True).issuer_name(
        subject
    )
    return {
        "certificate": _sign_certificate(builder, key).decode(),
        "private_key": encode_private_key(key).decode(),
    }


def _create_builder(
    subject: x509.Name, public_key: ec.EllipticCurvePublicKey, validity_days: float, *, is_ca: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(not is_ca, False, False, False, False, is_ca, is_ca, False, False)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(public_key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _MAX_CLOCK_SKEW)
        .not_valid_after(now + timedelta(validity_days))
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public_key), critical=False)
    )


def _sign_certificate(builder: x509.CertificateBuilder, key: ec.EllipticCurvePrivateKey) -> bytes:
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(key.public_key())
    return (
        builder.add_extension(issuer, critical=False).sign(key, hashes.SHA256()).public_bytes(_PEM)
    )


def _make_subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _make_general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.partition("%")[0]))
    except ValueError:
        return x509.DNSName(host.encode("idna").decode())
