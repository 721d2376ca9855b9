"""The KubeRay manifest. tests/cluster starts a real Ray with its settings."""

import os
import shlex
from importlib import metadata, resources
from pathlib import Path

import jsonschema
import pytest
import yaml

from pepo_launch.settings.compose import load_config
from tests.shared_data import shared_file

FILES, JOB = yaml.safe_load_all((resources.files("pepo_launch") / "rayjob.yaml").read_text())
CLUSTER = JOB["spec"]["rayClusterSpec"]


def closed(schema):
    """Kubernetes drops or refuses a field that a schema does not list, where JSON Schema allows it."""
    schema = dict(schema)
    if "properties" in schema:
        schema["properties"] = {name: closed(field) for name, field in schema["properties"].items()}
        schema.setdefault("additionalProperties", False)
    if "items" in schema:
        schema["items"] = closed(schema["items"])
    return schema


def test_it_fits_kuberays_schema():
    crd = yaml.safe_load(
        Path(os.environ.get("KUBERAY_CRD") or shared_file("ray.io_rayjobs.yaml")).read_text()
    )["spec"]
    [version] = [v for v in crd["versions"] if f"{crd['group']}/{v['name']}" == JOB["apiVersion"]]
    validator = jsonschema.Draft4Validator(closed(version["schema"]["openAPIV3Schema"]))
    assert JOB["kind"] == crd["names"]["kind"]
    validator.validate(JOB)
    assert not validator.is_valid(JOB | {"spec": JOB["spec"] | {"entryPoint": "misspelt"}})


def test_its_command_joins_the_cluster_and_writes_to_the_shared_volume():
    program, command, *words = shlex.split(JOB["spec"]["entrypoint"])
    config = load_config(words)
    assert (program, command, config.cluster.address) == ("pepo", "train", "auto")
    assert config.run.dir.startswith("/shared/")
    assert CLUSTER["rayVersion"].split(".")[:2] == metadata.version("ray").split(".")[:2]


def test_its_gpus_are_in_one_pod_as_it_asks_for_no_rdma():
    [container] = CLUSTER["headGroupSpec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert not any(group["replicas"] or group["minReplicas"] for group in CLUSTER["workerGroupSpecs"])


@pytest.mark.parametrize("group", [CLUSTER["headGroupSpec"], *CLUSTER["workerGroupSpecs"]])
def test_its_pods_give_ray_nowhere_to_call(group, monkeypatch):
    import requests
    from ray._common.usage import usage_lib

    pod = group["template"]["spec"]
    [container] = pod["containers"]
    variables = {entry["name"]: entry.get("value") for entry in container["env"]}
    [mount] = [
        m
        for m in container["volumeMounts"]
        if m["mountPath"] == f"{variables['HOME']}/ray_bootstrap_config.yaml"
    ]
    assert {"name": mount["name"], "configMap": FILES["metadata"]} in pod["volumes"]
    assert yaml.safe_load(FILES["data"][mount["subPath"]]) == {}

    for name in ("RAY_USAGE_STATS_ENABLED", "RAY_USAGE_STATS_REPORT_URL"):
        monkeypatch.setenv(name, variables[name])
    assert not usage_lib.usage_stats_enabled()
    with pytest.raises(requests.exceptions.MissingSchema):  # preparing a request sends nothing
        requests.Request("POST", usage_lib._usage_stats_report_url()).prepare()
