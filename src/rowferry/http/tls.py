"""Whom the client trusts, and how it proves who it is."""

import os
import re
import ssl
from pathlib import Path
from typing import Any

import wreq

from rowferry.core.errors import JobError

_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def tls_options(ca_file: Path | None, cert_file: Path | None, key_file: Path | None) -> dict[str, Any]:
    """As keywords of the library's client."""
    try:
        options: dict[str, Any] = {"tls_verify": _roots(ca_file)}
        if cert_file:
            options["tls_identity"] = _identity(cert_file, key_file or cert_file)
    except OSError as error:
        raise JobError(f"execution.tls: cannot read {error.filename} ({error.strerror}). Check the path.") from None
    return options


def _identity(cert_file: Path, key_file: Path) -> Any:
    try:
        return wreq.Identity.from_pkcs8_pem(cert_file.read_bytes(), _private_key(key_file))
    except (wreq.TlsError, wreq.BuilderError):
        raise JobError(f"execution.tls: {cert_file} and its key must be PEM files that belong together.") from None


def _private_key(path: Path) -> bytes:
    key = re.search(rb"-----BEGIN PRIVATE KEY-----.*?-----END PRIVATE KEY-----\s?", path.read_bytes(), re.DOTALL)
    if key is None:
        raise JobError(
            f"execution.tls: {path} holds no PKCS#8 key. Make one: openssl pkey -in {path.name} -out key8.pem"
        )
    return key[0]


def _roots(ca_file: Path | None) -> Any:
    system_file = ssl.get_default_verify_paths().cafile
    if not (system_file or ca_file or os.environ.get("SSL_CERT_DIR")):
        return True  # with no file of roots (macOS, Windows), the library's own copy of the public ones serves
    certificates = _system_certificates(system_file)
    if ca_file:
        certificates += _own_certificates(ca_file)
    # The default paths are SSL_CERT_FILE and SSL_CERT_DIR. The folder is searched only when a root is needed.
    return wreq.CertStore(pem_certs=certificates, default_paths=True)


def _own_certificates(ca_file: Path) -> list[str]:
    certificates = _certificates_in(ca_file)
    if not certificates:
        raise JobError(f"execution.tls: {ca_file} holds no certificate in PEM form. Name a file that does.")
    try:
        wreq.CertStore.from_pem_stack(ca_file.read_bytes())  # a store made from a list passes over a damaged one
    except (wreq.TlsError, wreq.BuilderError):
        raise JobError(f"execution.tls: a certificate in {ca_file} is damaged. Replace it.") from None
    return certificates


def _system_certificates(system_file: str | None) -> list[str]:
    """Those that the library's default paths may miss."""
    if system_file is None:
        from_system_store = ssl.create_default_context().get_ca_certs(binary_form=True)
        return [ssl.DER_cert_to_PEM_cert(certificate) for certificate in from_system_store]
    if system_file == os.environ.get("SSL_CERT_FILE"):
        return []
    return _certificates_in(Path(system_file))


def _certificates_in(path: Path) -> list[str]:
    return _CERTIFICATE.findall(path.read_text("ascii", errors="replace"))
