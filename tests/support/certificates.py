"""A private CA and certificates under it, as files."""

from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def issue(folder, host="localhost"):
    """The paths of a new CA's certificate, and of a certificate for the host and its key."""
    folder.mkdir()
    authority, key, now = *(ec.generate_private_key(ec.SECP256R1()) for _ in range(2)), datetime.now(UTC)
    ca_name, name = (x509.Name.from_rfc4514_string(f"CN={text}") for text in ("test CA", host))

    def certify(file, subject, own, *extensions):
        builder = x509.CertificateBuilder(
            ca_name,
            subject,
            own.public_key(),
            x509.random_serial_number(),
            now - timedelta(1),
            now + timedelta(1),
        )
        for extension in extensions:
            builder = builder.add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        (folder / file).write_bytes(
            builder.sign(authority, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        )
        return folder / file

    signs = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    identifier = x509.SubjectKeyIdentifier.from_public_key(authority.public_key())
    issuer = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(identifier)
    (folder / "key.pem").write_bytes(
        key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
    )
    return (
        certify("ca.pem", ca_name, authority, x509.BasicConstraints(True, None), signs, identifier),
        certify("cert.pem", name, key, x509.SubjectAlternativeName([x509.DNSName(host)]), issuer),
        folder / "key.pem",
    )
