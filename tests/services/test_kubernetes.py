"""The manifest, against the schema in dask-kubernetes' own package and against the commands that it runs."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from distributed.cli import dask_scheduler, dask_worker

from fipsdask.study.settings.cluster import Cluster

MANIFEST = yaml.safe_load((Path(__file__).parents[2] / "cluster/daskjob.yaml").read_text())


def closed(schema):
    """Return a schema that refuses the unknown fields which Kubernetes would drop."""
    if "properties" in schema and not schema.get("x-kubernetes-preserve-unknown-fields"):
        properties = {name: closed(part) for name, part in schema["properties"].items()}
        return schema | {"properties": properties, "additionalProperties": False}
    if schema.get("format") == "int-or-string" or schema.get("x-kubernetes-int-or-string"):
        return {"type": ["integer", "string"]}
    return schema | ({"items": closed(schema["items"])} if "items" in schema else {})


@pytest.fixture(scope="module")
def definition(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "dask-kubernetes"]
    if (done := subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)).returncode:
        pytest.skip(f"pip cannot download dask-kubernetes: {done.stderr[-200:]}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        (name,) = [name for name in wheel.namelist() if name.endswith("/crds/daskjob.yaml")]
        return yaml.safe_load(wheel.read(name))["spec"]


def test_the_manifest_passes_its_schema(definition):
    jsonschema = pytest.importorskip("jsonschema")
    (version,) = [one for one in definition["versions"] if MANIFEST["apiVersion"].endswith(f"/{one['name']}")]
    assert MANIFEST["apiVersion"] == f"{definition['group']}/{version['name']}"
    assert MANIFEST["kind"] == definition["names"]["kind"]
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]["properties"]["spec"]))
    validator.validate(MANIFEST["spec"])
    for right, wrong in (("volumeMounts", "volumeMount"), ("replicas: 4", "replicas: four")):
        assert not validator.is_valid(yaml.safe_load(yaml.safe_dump(MANIFEST["spec"]).replace(right, wrong)))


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
