"""TLS for gRPC: from certificate files, or mutual under a CA that the cluster secret derives."""

import ssl
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import grpc

from petalgate_common.config.settings import GrpcOptions
from petalgate_common.errors import StartupError
from petalgate_common.security.secret import Secret

# In every derived certificate. A client checks that the server holds the secret, not which server it is.
_CLUSTER_HOST_NAME = "member.petalgate"


class Tls(NamedTuple):
    """PEM data."""

    certificate: bytes | None
    key: bytes | None
    # Without one, a server asks for no certificate and a client trusts the public CAs.
    ca: bytes | None
    # What a client looks for in the server's certificate, in place of the host's name.
    name: str | None = None

    def for_server(self) -> grpc.ServerCredentials:
        if not self.certificate or not self.key:
            raise StartupError("a worker with --grpc-ca needs --grpc-cert")
        return grpc.ssl_server_credentials([(self.key, self.certificate)], self.ca, self.ca is not None)

    def for_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.ca, self.key, self.certificate)


def grpc_tls(settings: GrpcOptions) -> Tls | None:
    secret = settings.cluster_secret()
    if not (settings.grpc_cert or settings.grpc_ca):
        return derived_tls(secret) if secret else None
    if secret and not (settings.grpc_cert and settings.grpc_ca):
        raise StartupError(
            "with a cluster secret both ends must prove themselves: give --grpc-cert and --grpc-ca"
        )
    files = settings.grpc_cert, settings.grpc_key or settings.grpc_cert, settings.grpc_ca
    check_pem_files(*files, "--grpc")
    certificate, key, ca = (path.read_bytes() if path else None for path in files)
    return Tls(certificate, key, ca)


def check_pem_files(certificate: Path | None, key: Path | None, ca: Path | None, flag: str) -> None:
    """Names the file that cannot be used, which gRPC and uvicorn do not."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise StartupError(
            f"cannot use {certificate} with the key in {key or certificate}: {error.strerror}; "
            f"{flag}-cert and {flag}-key take a matching pair of unencrypted PEM files"
        ) from error
    try:
        if ca:
            context.load_verify_locations(ca)
    except OSError as error:
        raise StartupError(f"cannot use {ca}: {error.strerror}; {flag}-ca takes a PEM file") from error


def derived_tls(secret: Secret) -> Tls:
    # Imported here, so that a process without a secret runs without the package.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    # 31 bytes stay below the order of the curve.
    authority = ec.derive_private_key(int.from_bytes(secret.derive("grpc ca")[:31]) + 1, ec.SECP256R1())
    own = ec.generate_private_key(ec.SECP256R1())

    def named(name: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])

    def certify(key: ec.EllipticCurvePrivateKey, name: str) -> bytes:
        return (
            # Valid at any time, so that a wrong clock cannot cut a cluster apart.
            x509.CertificateBuilder(
                named("Petalgate cluster"),
                named(name),
                key.public_key(),
                x509.random_serial_number(),
                datetime(1970, 1, 1),
                datetime(9999, 12, 31),
            )
            .add_extension(x509.BasicConstraints(ca=key is authority, path_length=None), critical=True)
            .add_extension(x509.SubjectAlternativeName([x509.DNSName(_CLUSTER_HOST_NAME)]), critical=False)
            .sign(authority, hashes.SHA256())
            .public_bytes(serialization.Encoding.PEM)
        )

    key = own.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return Tls(
        certify(own, _CLUSTER_HOST_NAME), key, certify(authority, "Petalgate cluster"), _CLUSTER_HOST_NAME
    )
