"""Finds the API server and the service account that Kubernetes gives a pod."""

import ssl
from collections.abc import Mapping
from pathlib import Path

from elasticd.agent.spec import KubernetesSpec

_DEFAULT_DIRECTORY = "/var/run/secrets/kubernetes.io/serviceaccount"
_DIRECTORY_VARIABLE = "ELASTICD_SERVICE_ACCOUNT_DIR"


class ServiceAccountError(Exception):
    """This process has no usable service account. The message has the fix."""


def find_service_account(env: Mapping[str, str]) -> KubernetesSpec:
    """Reads the variables and files that the kubelet provides. Does not use the network."""
    host, port = env.get("KUBERNETES_SERVICE_HOST"), env.get("KUBERNETES_SERVICE_PORT") or "443"
    if not host:
        raise ServiceAccountError("KUBERNETES_SERVICE_HOST is not set: run elasticd in a pod")
    if not (port.isdecimal() and 0 < int(port) <= 65535):
        raise ServiceAccountError(f"KUBERNETES_SERVICE_PORT must be a port, not {port!r}")
    directory = account_directory(env)
    read_token(directory)
    has_namespace_file = (directory / "namespace").exists()
    namespace = None if has_namespace_file else env.get("POD_NAMESPACE")
    return KubernetesSpec(
        server=(host.strip("[]"), int(port)),
        namespace=namespace or _read(directory / "namespace"),
        account_dir=directory,
    )


def account_directory(env: Mapping[str, str]) -> Path:
    return Path(env.get(_DIRECTORY_VARIABLE) or _DEFAULT_DIRECTORY).absolute()


def read_token(directory: Path) -> str:
    """Returns the current token. The kubelet replaces it about once an hour."""
    return _read(directory / "token")


def load_tls_context(directory: Path) -> ssl.SSLContext:
    path = directory / "ca.crt"
    try:
        context = ssl.create_default_context(cafile=path)
    except OSError as error:
        cause = "not a PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise ServiceAccountError(
            f"cannot load {path} ({cause}): mount the ConfigMap kube-root-ca.crt there"
        ) from None
    # Python 3.13 sets this flag, which rejects the CA certificates of many existing clusters.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError as error:
        raise ServiceAccountError(
            f"cannot read {path} ({error.strerror}): give the pod a service account, with "
            "automountServiceAccountToken: true"
        ) from None
