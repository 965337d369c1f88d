"""Which pod this process runs in, and on which Kubernetes node."""

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from elasticd.agent.kubernetes.service_account import (
    ServiceAccountError,
    account_directory,
    read_token,
)


@dataclass(frozen=True)
class PodIdentity:
    """Each field is empty if it is unknown."""

    name: str = ""
    uid: str = ""
    node: str = ""

    @property
    def platform_id(self) -> str | None:
        """The pod as other agents know it."""
        return f"{self.name}/{self.uid}" if self.name else None

    @classmethod
    def from_platform_id(cls, platform_id: str) -> "PodIdentity":
        name, _, uid = platform_id.partition("/")
        return cls(name, uid)


def find_pod_identity(env: Mapping[str, str]) -> PodIdentity:
    """Reads the downward API's variables and the pod's token, so it needs no request or right.

    A token that the kubelet has made names its pod, and from Kubernetes 1.30 also the node.
    """
    claims = _read_claims(env)

    def claim(kind: str, key: str) -> str:
        found = claims.get(kind)
        return str(found.get(key) or "") if isinstance(found, dict) else ""

    return PodIdentity(
        name=claim("pod", "name") or env.get("POD_NAME", ""),
        uid=claim("pod", "uid") or env.get("POD_UID", ""),
        node=env.get("NODE_NAME") or claim("node", "name"),
    )


def _read_claims(env: Mapping[str, str]) -> dict[str, Any]:
    """Returns Kubernetes's part of the token, which is a JSON Web Token."""
    try:
        payload = read_token(account_directory(env)).split(".")[1]
        return dict(json.loads(base64.urlsafe_b64decode(payload + "=="))["kubernetes.io"])
    except (ServiceAccountError, LookupError, ValueError, TypeError):
        return {}
