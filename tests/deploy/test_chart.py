"""Tests the Helm chart and the vLLM Deployments: renders them, validates them and runs them."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.kubelet import Pod, route_services
from support.pool import wait_until
from support.sandbox import GATEWAY, need, output, round_trip

yaml = pytest.importorskip("yaml")
pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
SMALL = "node.segmentSize=8Mi"
STANDBY = ("master.replicas=2", f"master.etcd={{{GATEWAY}:2379}}")
TLS = ("tls.masterSecret=master", "tls.nodeSecret=node")
PERSISTENT = ("node.segmentDir=/dev/shm", "node.diskDir=/var/lib", "node.diskSize=16Mi")
RDMA = ("node.rdma.resource=rdma/hca", "node.hugePages=2Mi", "node.hostNetwork=true")
ETCD_ACCESS = ("master.etcdUser=pool", "master.etcdLoginSecret=login", "master.etcdTlsSecret=etcd")
# In these tests a master's HTTP port stands for an engine: the router takes a 404 for healthy.
ROUTER = ("router.enabled=true", "router.engines={dns+http://kvpool-master.default.svc:7452}")
MONITORING = [f"monitoring.{name}=true" for name in ("serviceMonitor", "alerts", "dashboard")]


def helm(*words, values=()):
    need("helm")
    return ["helm", *words, str(DEPLOY / "helm"), *(f"--set={value}" for value in values)]


def render(*values):
    text = output(*helm("template", "kvpool", "--namespace=default", values=values))
    return [*filter(None, yaml.safe_load_all(text))]


def of_kind(manifests, kind):
    return [manifest for manifest in manifests if manifest["kind"] == kind]


def node_spec(*values):
    return of_kind(render(*values), "DaemonSet")[0]["spec"]["template"]["spec"]


def example(name):
    return yaml.safe_load((DEPLOY / "vllm" / name).read_text())


def start(host, manifests, secrets=None):
    """Starts a pod for each workload, waits until all are ready, and returns them."""
    workloads = of_kind(manifests, "Deployment") + of_kind(manifests, "DaemonSet")
    pods = [Pod(host, workload, secrets) for workload in workloads]
    route_services(host, manifests, pods)
    for pod in pods:
        pod.start()
    for pod in pods:
        pod.wait_until_ready()
    return pods


def certificates(folder, **names):
    """Returns a folder for each Secret, filled as cert-manager would fill it."""
    ca = pytest.importorskip("trustme").CA()
    for secret, hosts in names.items():
        (own := folder / secret).mkdir()
        issued = ca.issue_cert(*hosts)
        ca.cert_pem.write_to_path(own / "ca.crt")
        issued.cert_chain_pems[0].write_to_path(own / "tls.crt")
        issued.private_key_pem.write_to_path(own / "tls.key")
    return {secret: folder / secret for secret in names}


def test_helm_and_the_schemas_of_kubernetes_accept_the_manifests():
    validator = pytest.importorskip("kubernetes_validate")
    everything = [*STANDBY, *TLS, *PERSISTENT, *RDMA, *MONITORING, "image.pullSecrets={one}"]
    everything += [*ETCD_ACCESS, "node.moreDiskDirs={/mnt/b}", *ROUTER, "tls.routerSecret=router"]
    output(*helm("lint", "--strict", values=everything))
    manifests = [*render(*ROUTER), *render(*everything), *map(example, DEPLOY.glob("vllm/*.yaml"))]
    for manifest in manifests:
        if "coreos" not in manifest["apiVersion"]:
            validator.validate(manifest, "1.25", strict=True)


def test_the_monitoring_objects_carry_the_files_and_select_the_masters():
    manifests = render(*STANDBY, *MONITORING, "monitoring.labels.release=mine")
    [rules], [board], [monitor] = (
        of_kind(manifests, kind) for kind in ("PrometheusRule", "ConfigMap", "ServiceMonitor")
    )
    assert rules["spec"] == yaml.safe_load((DEPLOY / "helm/monitoring/alerts.yaml").read_text())
    assert board["data"]["kvpool.json"] == (DEPLOY / "helm/monitoring/dashboard.json").read_text()
    assert board["metadata"]["labels"]["grafana_dashboard"] == "1"
    assert monitor["metadata"]["labels"]["release"] == "mine"
    for service in of_kind(manifests, "Service"):
        wanted = monitor["spec"]["selector"]["matchLabels"]
        assert wanted.items() <= service["metadata"]["labels"].items()
        assert monitor["spec"]["endpoints"][0]["port"] in [
            port["name"] for port in service["spec"]["ports"]
        ]


@pytest.mark.parametrize(
    ("values", "limits"),
    [
        ([], {"memory": "66560Mi"}),
        (["node.diskDir=/mnt", "node.diskSize=2Ti"], {"memory": "68608Mi"}),
        (RDMA, {"memory": "1024Mi", "hugepages-2Mi": "65536Mi", "rdma/hca": 1}),
        (
            ["node.hugePages=1Gi", "node.segmentDir=/dev/hugepages"],
            {"memory": "1024Mi", "hugepages-1Gi": "67584Mi"},
        ),
    ],
)
def test_a_nodes_resources_follow_its_sizes(values, limits):
    [container] = node_spec("node.segmentSize=64Gi", *values)["containers"]
    assert container["resources"]["limits"] == limits


@pytest.mark.parametrize(
    ("values", "protocol"), [([], "rdma"), (["node.rdma.protocol=efa"], "efa")]
)
def test_a_node_with_a_nic_serves_the_chosen_protocol(values, protocol):
    [container] = node_spec(*RDMA, *values)["containers"]
    assert f"--protocol={protocol}" in container["args"]


def test_the_grace_period_outlasts_the_stop_timeout():
    spec = node_spec("node.stopTimeoutSeconds=300")
    assert "--stop-timeout=300" in spec["containers"][0]["args"]
    assert spec["terminationGracePeriodSeconds"] == 310


def test_a_command_in_a_standbys_pod_can_find_the_leader():
    for master in of_kind(render(*STANDBY), "Deployment"):
        [variable] = master["spec"]["template"]["spec"]["containers"][0]["env"]
        hosts = ("127.0.0.1", "kvpool-master.default.svc", "kvpool-master-2.default.svc")
        assert variable == {"name": "KVPOOL_MASTER", "value": ",".join(f"{h}:7451" for h in hosts)}


def test_each_file_and_disk_that_a_flag_names_is_mounted():
    manifests = render(*STANDBY, *ETCD_ACCESS, *PERSISTENT, "node.moreDiskDirs={/mnt/b}")
    sources = {}  # What lies behind each path of each flag.
    for workload in of_kind(manifests, "Deployment") + of_kind(manifests, "DaemonSet"):
        spec = workload["spec"]["template"]["spec"]
        [container], volumes = spec["containers"], {v["name"]: v for v in spec["volumes"]}
        mounts = {m["mountPath"]: volumes[m["name"]] for m in container["volumeMounts"]}
        for flag, _, value in (word.partition("=") for word in container["args"]):
            if flag == "--disk":
                sources[flag] = [mounts[path]["hostPath"]["path"] for path in value.split(",")]
            elif flag.startswith(("--etcd-tls", "--etcd-password")):
                folder, _, key = value.rpartition("/")
                sources[flag] = (mounts[folder]["secret"]["secretName"], key)
    assert sources == {
        "--disk": ["/var/lib/kvpool.default", "/mnt/b/kvpool.default"],
        "--etcd-password-file": ("login", "password"),
        "--etcd-tls-ca": ("etcd", "ca.crt"),
        "--etcd-tls-cert": ("etcd", "tls.crt"),
        "--etcd-tls-key": ("etcd", "tls.key"),
    }


def test_without_host_paths_no_container_runs_as_root():
    text = json.dumps(render("node.socketDir="))
    assert "hostPath" not in text and '"runAsUser": 0' not in text


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("master.replicas=2", "needs master.etcd"),
        ("master.admins={ops}", "needs tls.masterSecret"),
        ("tls.masterSecret=one", "go together"),
        ("node.diskDir=/mnt", "go together"),
        ("master.etcdUser=pool", "go together"),
        ("node.moreDiskDirs={/mnt}", "needs node.diskDir"),
        ("router.enabled=true", "needs router.engines"),
        ("router.engines={vllm:8000}", "engines"),
        (",".join(ROUTER + TLS), "tls.routerSecret go together"),
        ("node.segmentSize=64", "segmentSize"),
        ("node.segmentsize=64Gi", "segmentsize"),
    ],
)
def test_a_mistake_in_the_values_is_named(value, cause):
    ran = subprocess.run(helm("template", values=[value]), capture_output=True, text=True)
    assert ran.returncode and cause in ran.stderr


def test_the_default_chart_serves_both_vllm_examples(host):
    master, node = start(host, render(SMALL))
    for name, result in (("shared-memory", "STORED shm"), ("no-host-path", "PRESENT tcp")):
        engine = Pod(host, example(f"{name}.yaml"))
        config = json.loads(engine.container["args"][-1])
        assert config["kv_connector"] == "KVPoolConnector"
        assert engine.exec(*round_trip(**config["kv_connector_extra_config"])).strip() == result
    [row] = json.loads(master.exec("kvpool", "status", "--json"))["nodes"]
    assert row["name"] == "host-1:kvpool"
    assert "Purged" in master.exec("kvpool", "purge", "sandbox")
    node.stop()
    master.stop()


def test_a_router_is_scraped_in_a_job_of_its_own():
    manifests = render(*ROUTER, *MONITORING)
    [monitor] = of_kind(manifests, "ServiceMonitor")
    jobs = {e["port"]: e["relabelings"][0]["replacement"] for e in monitor["spec"]["endpoints"]}
    assert {
        service["metadata"]["name"]: [
            jobs[port["name"]] for port in service["spec"]["ports"] if port["name"] in jobs
        ]
        for service in of_kind(manifests, "Service")
    } == {
        "kvpool-master": ["kvpool/default/kvpool"],
        "kvpool-router": ["kvpool-router/default/kvpool"],
    }


def test_the_router_reaches_the_master_by_tls_and_finds_its_engines_by_name(host, tmp_path):
    secrets = certificates(tmp_path, master=["kvpool-master.default.svc"], router=["router"])
    tls = ("tls.masterSecret=master", "tls.routerSecret=router")
    master, router = start(host, render("node.enabled=false", *ROUTER, *tls), secrets)
    fetch = (
        "import http.client; c = http.client.HTTPConnection('127.0.0.1', 7450); "
        "c.request('GET', '/health'); print(c.getresponse().read().decode())"
    )
    expected = {"pool": True, "engines": {f"http://{master.address}:7452": True}, "sleeping": []}
    wait_until(lambda: json.loads(router.exec(sys.executable, "-c", fetch)) == expected)
    router.stop()


def test_with_tls_and_a_standby_a_block_outlives_every_pod(host, tmp_path, capfd):
    need("etcd")
    url = f"http://{GATEWAY}:2379"
    etcd = ["etcd", "--data-dir=/run/etcd", "--log-level=error", "--logger=zap"]
    etcd += [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
    host.start(host.command(etcd))
    names = ["kvpool-master.default.svc", "kvpool-master-2.default.svc"]
    secrets = certificates(tmp_path, master=names, node=["node"])
    *masters, node = start(host, render(SMALL, *STANDBY, *TLS, *PERSISTENT), secrets)

    files = {"tls_ca": "ca.crt", "tls_cert": "tls.crt", "tls_key": "tls.key"}
    tls = {setting: f"/run/kvpool/tls/{file}" for setting, file in files.items()}
    use = round_trip(master=",".join(f"{name}:7451" for name in names), **tls)
    assert node.exec(*use).split() == ["STORED", "shm"]
    for pod in (node, *masters):
        pod.stop()
    for pod in (masters[1], node):
        pod.start()
    node.wait_until_ready()

    def has_the_block():
        with contextlib.suppress(subprocess.CalledProcessError):  # Its etcd lease may have expired.
            status = json.loads(masters[1].exec("kvpool", "status", "--json"))
            return (status["blocks"], status["disk_blocks"]) == (1, 1) and status

    purge = ("kvpool", "purge", wait_until(has_the_block, 60)["namespaces"][0]["id"])
    with pytest.raises(subprocess.CalledProcessError):
        node.exec(*purge)
    assert "not in the master's --admin" in capfd.readouterr().err
    assert "Purged" in masters[1].exec(*purge)
