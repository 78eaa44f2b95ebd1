"""The manifests, on a real API server with Kubernetes' controllers and Dask's operator.

There is no node, so pods are made but never start. The tests stand in for a node where they report that a pod has
ended, and where they run the schedule's kubectl commands under its service account.
"""

import json
import secrets
import sys
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from distributed.cli import dask_scheduler, dask_worker

from fipsdask.runtime.clusters.batch import temporary_tls
from fipsdask.study.settings.cluster import Cluster
from tests.clusters import Host, require, until

FOLDER = Path(__file__).parents[2] / "cluster"
MANIFEST = yaml.safe_load((FOLDER / "daskjob.yaml").read_text())
CONTROLLERS = "cronjob,job,deployment,replicaset,garbagecollector,serviceaccount"
MADE_BY_THE_OPERATOR = "daskclusters,daskworkergroups,deployments,services"


class Kubernetes:
    """A control plane on the loopback of a network namespace."""

    def __init__(self, host, folder):
        self.host, self.folder = host, folder
        token, key = secrets.token_hex(), host.enter_context(temporary_tls(folder)).tls_client_key
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        admin = self.configuration("admin", token)
        self.start("etcd", f"--data-dir={folder}/etcd")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=192.0.2.0/24",
            "--authorization-mode=RBAC",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens.csv",
            "--service-account-issuer=https://127.0.0.1:6443",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
        )
        until(lambda: self.kubectl("get", "--raw=/readyz", code=None) == "ok", 90)
        (definition,) = [file for file in metadata.files("dask-kubernetes") if file.match("crds/daskjob.yaml")]
        self.kubectl("create", "--filename", definition.locate().parent)
        self.kubectl("wait", "--for=condition=Established", "--all", "customresourcedefinitions")
        self.start(
            "kube-controller-manager", f"--kubeconfig={admin}", f"--controllers={CONTROLLERS}", "--secure-port=0"
        )
        self.start(
            sys.executable, "-m", "kopf", "run", "--standalone", "-A", "-m", "dask_kubernetes.operator.controller"
        )
        until(lambda: self.get("serviceaccounts"))

    def configuration(self, user, token):
        server = {"server": "https://127.0.0.1:6443", "certificate-authority": f"{self.folder}/apiserver.crt"}
        settings = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": "default"}}],
            "current-context": "test",
        }
        (path := self.folder / f"{user}.yaml").write_text(yaml.safe_dump(settings))
        return path

    def start(self, *command):
        process = self.host.start(*command)
        self.host.callback(process.kill)  # an API server takes a minute to stop by itself

    def kubectl(self, *arguments, code=0):
        return self.host.run("kubectl", *arguments, code=code)

    def get(self, kinds, component=None):
        selector = [f"--selector=dask.org/component={component}"] if component else []
        found = json.loads(self.kubectl("get", kinds, "--output=json", *selector))["items"]
        return [one for one in found if one["metadata"]["name"] != "kubernetes"]  # the API server's own service

    def await_pods(self):
        until(lambda: [len(self.get("pods", role)) for role in ("worker", "scheduler", "job-runner")] == [4, 1, 1])

    def end_run(self, phase):
        patch = json.dumps({"status": {"phase": phase}})
        self.kubectl("patch", "pod/fipsdask-runner", "--subresource=status", "--type=merge", "--patch", patch)


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
    pytest.importorskip("kopf")
    folder = tmp_path_factory.mktemp("kubernetes")
    with Host(KUBECONFIG=folder / "admin.yaml", KUBECACHEDIR=folder / "cache") as host:
        made = Kubernetes(host, folder)
        made.kubectl("label", "namespace/default", "pod-security.kubernetes.io/enforce=restricted")
        yield made


def test_the_operator_makes_a_cluster_that_shares_no_disk_and_removes_it(kubernetes):
    kubernetes.kubectl("apply", "--validate=strict", "--filename", FOLDER / "daskjob.yaml")
    kubernetes.await_pods()
    (service,), (scheduler,) = kubernetes.get("services"), kubernetes.get("pods", "scheduler")
    (port,), (listening,) = service["spec"]["ports"], scheduler["spec"]["containers"][0]["ports"]
    assert service["spec"]["selector"].items() <= scheduler["metadata"]["labels"].items()
    assert port["targetPort"] == listening["name"]
    assert [volume["name"] for volume in scheduler["spec"]["volumes"]] == ["tls"]

    names = set()
    for pod in kubernetes.get("pods", "worker") + kubernetes.get("pods", "job-runner"):
        (container,) = pod["spec"]["containers"]
        environment = {variable["name"]: variable["value"] for variable in container["env"]}
        assert environment["DASK_SCHEDULER_ADDRESS"] == f"tls://{service['metadata']['name']}:{port['port']}"
        assert container["envFrom"] == [{"secretRef": {"name": "fipsdask-s3"}}]
        kinds = {kind for volume in pod["spec"]["volumes"] for kind in volume}
        assert kinds - {"configMap"} == {"name", "secret", "emptyDir"}
        names.add(environment.get("DASK_WORKER_NAME"))
    assert len(names - {None}) == 4

    kubernetes.end_run("Succeeded")
    until(lambda: not kubernetes.get(MADE_BY_THE_OPERATOR) and not kubernetes.get("pods", "worker"))
    kubernetes.kubectl("delete", "daskjob/fipsdask", "--cascade=foreground")


def test_the_schedule_replaces_the_last_run_and_ends_as_its_own_does(kubernetes):
    kubernetes.kubectl("apply", "--validate=strict", "--filename", FOLDER / "cronjob.yaml")
    assert kubernetes.get("cronjobs")[0]["spec"]["concurrencyPolicy"] == "Forbid"
    kubernetes.kubectl("create", "job", "tonight", "--from=cronjob/fipsdask")
    until(lambda: kubernetes.get("pods"))
    pod = kubernetes.get("pods")[0]["spec"]
    token = kubernetes.kubectl("create", "token", pod["serviceAccountName"]).strip()
    account = f"--kubeconfig={kubernetes.configuration('schedule', token)}"
    remove, start, await_end, check = (
        [account, *(text.replace("/config", str(FOLDER)) for text in step["args"])]
        for step in pod["initContainers"] + pod["containers"]
    )
    # The first run is cut short, as when the schedule's own pod is evicted.
    for phase, code in ((None, None), ("Failed", 1), ("Succeeded", 0)):
        kubernetes.kubectl(*remove)
        assert not kubernetes.get(MADE_BY_THE_OPERATOR) + kubernetes.get("pods", "job-runner")
        kubernetes.kubectl(*start)
        if phase is None:
            kubernetes.await_pods()
            continue
        waiting = kubernetes.host.start("kubectl", *await_end)
        kubernetes.await_pods()
        assert waiting.poll() is None
        kubernetes.end_run(phase)
        assert waiting.wait(60) == 0
        kubernetes.kubectl(*check, code=code)

    for request in ("get secrets", "create pods", "delete daskjobs/another", "list daskjobs"):
        assert kubernetes.kubectl(account, "auth", "can-i", *request.split(), code=1).startswith("no")


@pytest.mark.parametrize(("role", "command"), [("worker", dask_worker.main), ("scheduler", dask_scheduler.main)])
def test_the_pods_take_their_arguments_and_use_tls(role, command):
    (container,) = MANIFEST["spec"]["cluster"]["spec"][role]["spec"]["containers"]
    assert container["args"][:2] == ["dask", role]
    # The TLS files need exist only in the pod.
    arguments = [text.replace("/tls/tls.crt", __file__).replace("/tls/tls.key", __file__) for text in container["args"]]
    given = command.make_context(role, arguments[2:]).params
    assert given["protocol"] == "tls"
    assert given["tls_ca_file"] == given["tls_cert"] == given["tls_key"] == __file__
    assert given["dashboard_address"].startswith("127.0.0.1:")


def test_the_run_finds_the_scheduler(monkeypatch):
    for variable in MANIFEST["spec"]["job"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    name, service = MANIFEST["metadata"]["name"], MANIFEST["spec"]["cluster"]["spec"]["scheduler"]["service"]
    assert Cluster().placed().address == f"tls://{name}-scheduler:{service['ports'][0]['port']}"
    assert service["selector"]["dask.org/cluster-name"] == name
