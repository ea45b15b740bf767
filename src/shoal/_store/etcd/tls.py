"""TLS toward etcd, and what to tell a user whose certificate does not do."""

import ssl
from typing import NoReturn

from shoal._store import errors

_FILES = ("cacert", "cert", "key")

# OpenSSL's X509_V_ERR codes.
_UNKNOWN_ISSUER = (2, 7, 18, 19, 20, 21)
_OUT_OF_DATE = (9, 10)
_WRONG_NAME = (62, 64)
_WRONG_PURPOSE = 26
_AGAINST_RFC_5280 = range(78, 95)

# The alerts with which a server turns a client's certificate down, or asks for one.
_REJECTIONS = ("BAD_CERTIFICATE", "CERTIFICATE_REQUIRED", "UNKNOWN_CA", "CERTIFICATE_EXPIRED", "CERTIFICATE_UNKNOWN")


def context(files: dict[str, str]) -> ssl.SSLContext | None:
    """None if no file is named. An empty `cacert` stands for the system's authorities."""
    if not files.keys() & set(_FILES):
        return None
    for name in _FILES:
        try:
            if files.get(name):
                open(files[name], "rb").close()
        except OSError as error:
            raise ValueError(f"Cannot read etcd's `{name}` file {files[name]}: {error.strerror}.") from None
    try:
        made = ssl.create_default_context(cafile=files.get("cacert") or None)
    except ssl.SSLError:
        raise ValueError(f"etcd's `cacert` file {files['cacert']} holds no certificate in PEM format.") from None
    if "cert" in files or "key" in files:
        _load_own(made, files.get("cert"), files.get("key") or None)
    return made


def _load_own(into: ssl.SSLContext, cert: str | None, key: str | None) -> None:
    def refuse_to_prompt() -> NoReturn:
        raise ValueError(f"The key for etcd in {key or cert} has a passphrase. Remove it with `openssl pkey`.")

    if not cert:
        raise ValueError("A client certificate for etcd needs a `cert` file, and a `key` file unless that holds both.")
    try:
        into.load_cert_chain(cert, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED", "KEY_TYPE_MISMATCH"):
            raise ValueError(
                f"The key in {key or cert} is not the key of the certificate for etcd in {cert}."
            ) from None
        raise ValueError(
            f"Cannot load the client certificate for etcd: {cert} must hold a certificate and {key or cert} its "
            f"private key, both in PEM format ({error.reason or error.strerror})."
        ) from None


def raise_if_lasting(error: BaseException, where: str) -> None:
    """Raises for a failure of TLS that no further try would cure."""
    if isinstance(error, ssl.SSLCertVerificationError):
        problem = error.verify_message.rstrip(".")
        raise errors.Refused(f"Cannot trust etcd at {where}: {problem}. {_cure(error.verify_code)}") from None
    reason = str(getattr(error, "reason", "")) if isinstance(error, ssl.SSLError) else ""
    if reason.endswith(_REJECTIONS):
        raise errors.Refused(
            f"etcd at {where} wants a client certificate, and got none that it accepts ({reason}). Give `cert` and "
            "`key`: a certificate for clientAuth, not expired, and signed by an authority in etcd's --trusted-ca-file."
        ) from None
    if reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        raise errors.Refused(
            f"{where} does not speak TLS. Leave out `cacert`, `cert` and `key`, or give etcd's https port."
        ) from None


def _cure(code: int) -> str:
    if code in _UNKNOWN_ISSUER:
        return "No authority in `cacert` signed its certificate. Give the file of the one that did."
    if code in _OUT_OF_DATE:
        return "Check this host's clock, and renew etcd's certificate or its authority's."
    if code in _WRONG_NAME:
        return "Use a name or an address in its certificate's subjectAltName, or add this one there."
    if code == _WRONG_PURPOSE:
        return "Reissue its certificate with serverAuth in extendedKeyUsage."
    if code in _AGAINST_RFC_5280:
        return (
            "Its certificate or its authority's breaks RFC 5280, which Python enforces from 3.13 on, even where "
            "etcdctl accepts it. Reissue them: an authority needs `basicConstraints=critical,CA:TRUE`, "
            "`keyUsage=keyCertSign` and `subjectKeyIdentifier=hash`, and etcd's needs `authorityKeyIdentifier=keyid`."
        )
    return "`openssl verify -x509_strict -CAfile CACERT CERTIFICATE` checks it in the same way."
