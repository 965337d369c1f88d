"""A real API server and its etcd, with RBAC and service account tokens."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess

from tests.cluster import Etcd
from tests.harness import PATIENCE_S, ROOT, free_port, need, need_program, run, wait_until

SERVICE_IP = "10.96.0.1"  # the first address of the range is the API server's


def kubernetes_program(name):
    """Finds one of the programs that `make test-full` installs."""
    path = shutil.which(name, path=f"{ROOT / '.kubernetes' / 'bin'}:{os.environ['PATH']}")
    need(path, f"the program {name}, which `make .kubernetes` installs")
    return path


class ControlPlane(contextlib.AbstractContextManager):
    """Stores and authorizes objects, and runs no controller. `wrapper` precedes each command."""

    def __init__(self, directory, host="127.0.0.1", port=None, wrapper=()):
        self.directory, self.host, self.port = directory, host, port or free_port()
        self.ca_file = directory / "certificates" / "apiserver.crt"
        self.kubeconfig = directory / "kubeconfig"
        self._wrapper = wrapper
        self._write_credentials()
        with contextlib.ExitStack() as self._cleanup:
            self._etcd = Etcd(directory, flags=["--unsafe-no-fsync"], wrapper=wrapper)
            self._cleanup.enter_context(self._etcd)
            self.start_api_server()
            wait_until(lambda: self.get("namespace", "default"), "the default namespace")
            self._cleanup = self._cleanup.pop_all()

    def start_api_server(self):
        key = self.directory / "signing.key"
        self._api_server = self._start(
            "kube-apiserver",
            f"--etcd-servers=http://{self._etcd.endpoints}",
            f"--bind-address={self.host}",
            f"--advertise-address={self.host}",
            f"--secure-port={self.port}",
            f"--cert-dir={self.ca_file.parent}",
            f"--token-auth-file={self.directory / 'tokens.csv'}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            f"--service-cluster-ip-range={SERVICE_IP}/24",
            "--endpoint-reconciler-type=none",
            "--kubelet-preferred-address-types=InternalIP",
        )

        def is_ready():
            assert self._api_server.poll() is None, "the API server has exited: see its log"
            return self.ca_file.exists() and not self.run("kubectl", "get", "--raw=/readyz").stderr

        wait_until(is_ready, "the API server")

    def kill_api_server(self):
        self._api_server.kill()
        self._api_server.wait()

    def run(self, program, *args, stdin=None):
        """Runs kubectl or helm as the cluster's administrator."""
        return subprocess.run(
            list(map(str, [*self._wrapper, kubernetes_program(program), *args])),
            env={
                "KUBECONFIG": str(self.kubeconfig),
                "HOME": str(self.directory),
                "PATH": os.defpath,
            },
            input=stdin,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
        )

    def kubectl(self, *args, stdin=None):
        done = self.run("kubectl", *args, stdin=stdin)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def helm(self, *args):
        done = self.run("helm", *args)
        assert done.returncode == 0, done.stderr
        return done

    def create(self, *objects):
        items = {"apiVersion": "v1", "kind": "List", "items": objects}
        self.kubectl("create", "--filename=-", stdin=json.dumps(items))

    def get(self, *args):
        """Returns an object or a list, or None if there is no such object."""
        return json.loads(self.kubectl("get", *args, "--ignore-not-found", "-o=json") or "null")

    def token(self, account, namespace="default"):
        """Returns a new token of an existing service account."""
        return self.kubectl("create", "token", account, f"--namespace={namespace}").strip()

    def _write_credentials(self):
        token = secrets.token_hex(16)
        (self.directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        run(need_program("openssl"), "genrsa", "-out", self.directory / "signing.key", 2048)
        server = f"https://{self.host}:{self.port}"
        cluster = {"server": server, "certificate-authority": str(self.ca_file)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        self.kubeconfig.write_text(json.dumps(config))
        self.kubeconfig.chmod(0o600)

    def _start(self, program, *flags):
        argv = [*self._wrapper, kubernetes_program(program), *flags]
        with (self.directory / f"{program}.log").open("a") as log:
            process = subprocess.Popen(list(map(str, argv)), stdout=log, stderr=log)
        self._cleanup.callback(process.wait)
        self._cleanup.callback(process.kill)
        return process

    def __exit__(self, *_):
        self._cleanup.close()
