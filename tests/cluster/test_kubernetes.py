"""`--kubernetes`, against a real API server, a scheduler and three kubelets."""

import json
import os
import re
import signal
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime

import pytest
import yaml

from sb.plan.kubernetes.api import ROLE
from sb.results.folder import RunFolder
from sb.verdict.events.interruptions import judge_interruptions
from sb.verdict.settings.thresholds import Outage
from tests.cluster.test_accept import blamed, changed, verdict
from tests.cluster.test_machines import SHORTER
from tests.support import kubernetes
from tests.support.cli import command, entry, need_program, running, sleeper, wait_for
from tests.support.docs import commands, section
from tests.support.kubernetes import EMPTY_IMAGE, GPU_IMAGE, GPUS, RDMA, TORCH_IMAGE

pytestmark = pytest.mark.testbed
slow = pytest.mark.slow

NODES = ["node1", "node2", "node3"]
COUNT = {"command": command("echo value=$(hostname | tr -d node)")}
ONLY_GEMM = ["-C", "superbench.enable=[gemm-flops]", *changed("gemm-flops.parameters.soak=0")[1:]]


@pytest.fixture(scope="module")
def started():
    with kubernetes.started(3) as cluster:
        cluster.kubectl("create", "-f", ROLE)
        cluster.kubectl("create", "clusterrolebinding", "sb", "--clusterrole=sb", "--user=operator")
        cluster.kubectl("create", "rolebinding", "sb", "--role=sb", "--user=operator")
        yield cluster


@pytest.fixture
def cluster(started, sb):
    yield started
    sb.end_all()
    started.kubectl("delete", "pods", "--all", "--all-namespaces", "--grace-period=1")


@pytest.fixture
def start(sb, cluster):
    """Starts sb as a user who has only the shipped roles."""

    def start(*arguments, image=GPU_IMAGE):
        flags = ["--kubernetes", "--context", "operator", "-i", image, "--output-dir", "out"]
        return sb.start(*arguments, *flags, launcher=cluster.launcher)

    return start


@pytest.fixture
def run(sb, start):
    return lambda benchmarks, *flags, **more: sb.finish(
        start("run", "-c", sb.config(benchmarks), *flags, **more)
    )


def reasons(done):
    return {job["nodes"][0]: job["reason"] for job in done.jobs.values() if job["status"] != "ok"}


@contextmanager
def with_taint(cluster, node, taint):
    cluster.kubectl("taint", "node", node, taint)
    try:
        yield
    finally:
        cluster.kubectl("taint", "node", node, f"{taint.partition('=')[0].partition(':')[0]}-")


def test_a_slow_gpu_is_named_cordoned_and_rechecked(sb, cluster, start):
    node = cluster.nodes["node2"]
    healthy = node.gpus[5]
    node.fit_gpu(5, replace(healthy, speed=0.7))
    for name in NODES:
        cluster.kubectl("label", "--overwrite", "node", name, f"example.com/rack=r-{name == 'node3'}")
    try:
        with with_taint(cluster, "node1", f"{GPUS}=present:NoExecute"):
            done = sb.finish(start("accept", "--concurrency", "1", *ONLY_GEMM)).expect(1)
    finally:
        node.fit_gpu(5, healthy)
    assert blamed(done) == [("node2", "GPU 5")]
    assert any("2 leaf switches" in note for note in verdict(done)["notes"])
    assert "sb run --kubernetes --namespace default" in (done.folder / "evidence/node2.txt").read_text()
    assert not any(one["spec"].get("unschedulable") for one in cluster.get("nodes"))
    wait_for(lambda: not cluster.pods(), "the pods to go", 15)

    cluster.run("sh", "-e", edited(done.folder / "drain.sh"))
    assert [one["metadata"]["name"] for one in cluster.get("nodes") if one["spec"].get("unschedulable")] == [
        "node2"
    ]
    with with_taint(cluster, "node2", "node.kubernetes.io/unschedulable:NoSchedule"):  # as a controller would
        sb("accept", "--resume", "out", "--recheck", "--concurrency", "1", launcher=cluster.launcher).expect(
            0
        )
    cluster.run("sh", "-e", edited(done.folder / "resume.sh"))
    assert not any(one["spec"].get("unschedulable") for one in cluster.get("nodes"))


@slow
def test_the_guide_from_a_broken_contract_to_a_met_one(sb, cluster):
    # These kubelets are confined, so they run no privileged pod, and have only their own images.
    text = section("docs/guide.md", "On Kubernetes").replace("--privileged", "--context operator")
    lines = commands(text.replace("registry.example.com/sb:cuda", GPU_IMAGE))
    check, accept, recheck = (words[1:] for words in lines)
    sb.write("order.yaml", "contract: {nodes: {ordered: 3}, hardware: {gpus: 8}}")
    sb(*check, "-i", GPU_IMAGE, launcher=cluster.launcher).expect(0)

    node = cluster.nodes["node2"]
    healthy = node.gpus[5]
    node.fit_gpu(5, replace(healthy, speed=0.7))
    try:
        done = sb(*accept, "--concurrency", "1", *ONLY_GEMM, launcher=cluster.launcher).expect(1)
    finally:
        node.fit_gpu(5, healthy)
    assert "The contract is broken" in done.out
    assert "node2" in (sb.folder / "delivery/drain.sh").read_text()
    wait_for(lambda: not cluster.pods(), "the pods to go", 15)
    sb(*recheck, "--concurrency", "1", launcher=cluster.launcher).expect(0)
    assert "node2" in (sb.folder / "delivery/resume.sh").read_text()


def edited(script):
    """Only an administrator may cordon."""
    script.write_text(script.read_text().replace("--context operator", "--context admin"))
    return script


@slow
def test_the_shipped_suite_names_a_bad_cable(sb, cluster, start):
    sb.patience, node = 1200, cluster.nodes["node3"]
    node.set_speed("mlx5_3", cable=0.5)
    try:
        done = sb.finish(start("accept", "--concurrency", "1", *SHORTER)).expect(1)
    finally:
        node.set_speed("mlx5_3")
    assert blamed(done) == [("node3", "mlx5_3")]
    assert {"ib-traffic", "nccl-bw:pairs", "nccl-bw:fleet"} <= {one["benchmark"] for one in done.results}


@pytest.mark.parametrize("mode", ["mpi", pytest.param("torch.distributed", marks=slow)])
def test_ranks_find_each_other_across_pods(run, mode):
    need_program("mpirun")
    name = "mpi-collectives" if mode == "mpi" else "torch-collectives"
    benchmarks = {name: entry({"device": "cpu", "maxbytes": "4K"}, name=mode, proc_num=1)}
    done = run(benchmarks, "--limit", "!node1", "--smoke", image=TORCH_IMAGE).expect(0)
    assert done.job["nodes"] == ["node2", "node3"]
    assert done.summary["node3"][f"{name}/allreduce_4096_busbw"] > 0


def test_a_pod_has_its_devices_and_memory_and_no_more_rights(sb, cluster, run):
    (manifest, *_) = json.loads(run(COUNT, "--dry-run", "-o", "json").expect(0).out)["pods"]
    (container,) = manifest["spec"]["containers"]
    assert container["resources"]["limits"] == {GPUS: "8", RDMA: "1"}
    assert "privileged" not in container["securityContext"]
    printed = run(COUNT, "--dry-run").out.partition("\n...\n")[0]
    assert [one["spec"]["nodeName"] for one in yaml.safe_load_all(printed)] == NODES
    cluster.kubectl("create", "--dry-run=server", "-f", "-", text=printed)
    assert not cluster.pods()
    both = "import ctypes, mmap; open('/dev/shm/x', 'wb').write(bytes(99 << 20)); m = mmap.mmap(-1, 99 << 20)"
    locks = f'python3 -c "{both}; assert ctypes.CDLL(None).mlockall(1) == 0" && echo value=1'
    run({"command": command(locks)}, "--limit", "node1").expect(0)


def test_each_obstacle_costs_only_its_node_and_nothing_is_evicted(sb, cluster, run):
    cluster.kubectl("create", "priorityclass", "low", "--value=-5")
    container = {"name": "job", "image": GPU_IMAGE, "resources": {"limits": {GPUS: "1"}}}
    spec = {
        "hostNetwork": True,
        "priorityClassName": "low",
        "nodeSelector": {"kubernetes.io/hostname": "node2"},
    }
    cluster.create(
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "job"},
            "spec": {**spec, "containers": [container]},
        }
    )
    cluster.kubectl("wait", "--for=condition=Ready", "pod/job")
    with with_taint(cluster, "node3", "repair=soon:NoSchedule"):
        done = run(COUNT).expect(3)
    assert done.values == {("node1", 0): 1}
    assert "other pods are using it" in reasons(done)["node2"]
    assert "the taint repair:NoSchedule" in reasons(done)["node3"]
    (job,) = cluster.get("pods", "--field-selector", "metadata.name=job")
    assert (job["status"]["phase"], job["metadata"].get("deletionTimestamp")) == ("Running", None)
    cluster.kubectl("delete", "pod", "job", "--grace-period=1")
    assert len(sb("run", "--resume", "out", launcher=cluster.launcher).expect(0).values) == 3


@pytest.mark.parametrize(
    ("flags", "image", "reason"),
    [
        (["--lease", "3"], "127.0.0.1:1/sb:1", "connection refused"),
        ([], EMPTY_IMAGE, "has no python3"),
        (["--privileged"], GPU_IMAGE, "Kubernetes refused its pod: .*privileged: Forbidden"),
    ],
)
def test_a_pod_that_cannot_start_gives_kubernetes_reason(cluster, run, flags, image, reason):
    done = run(COUNT, "--limit", "node1", *flags, image=image).expect(3)
    assert re.search(reason, reasons(done)["node1"])
    wait_for(lambda: not cluster.pods(), "the pod to go", 15)


def test_a_namespaces_policies_are_told(sb, cluster):
    def reason(namespace):
        flags = ["--kubernetes", "-i", GPU_IMAGE, "--limit", "node1", "--namespace", namespace]
        done = sb("node", "check", *flags, "--output-dir", "out", launcher=cluster.launcher).expect(3)
        return verdict(done)["nodes"]["node1"]["findings"][0]["reason"]

    for name in "strict", "small":
        cluster.kubectl("create", "namespace", name)
    cluster.kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=baseline")
    limits = {"limits": [{"type": "Container", "default": {"cpu": "100m"}}]}
    cluster.create(
        {
            "apiVersion": "v1",
            "kind": "LimitRange",
            "metadata": {"name": "x", "namespace": "small"},
            "spec": limits,
        }
    )
    assert 'violates PodSecurity "baseline:latest"' in reason("strict")
    assert "limits the pod to 100m CPUs" in reason("small")
    assert 'namespaces "absent" not found' in reason("absent")


def test_a_pod_that_stays_pending_costs_only_its_node(cluster, run):
    os.kill(kubelet := cluster.pid("node3", "kubelet"), signal.SIGSTOP)
    try:
        done = run(COUNT, "--lease", "6", "--limit", "node1,node3").expect(3)
    finally:
        os.kill(kubelet, signal.SIGCONT)
    assert done.values == {("node1", 0): 1}
    assert "it is Pending" in reasons(done)["node3"]


def test_an_eviction_costs_its_node_and_a_dropped_stream_is_reconnected(sb, cluster, start):
    marker, flag = sleeper(), cluster.nodes["node1"].folder.parent / "again"
    benchmarks = {
        "command:first": command(f"[ $(hostname) = node3 -o -e {flag} ] || {marker}; echo value=1"),
        **COUNT,
    }
    process = start("run", "-c", sb.config(benchmarks))
    wait_for(lambda: len(running(marker)) == 2, "the jobs")
    pods = cluster.pods()
    name = pods["node1"]["metadata"]["name"]
    eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
    cluster.kubectl(
        "create", "--raw", f"/api/v1/namespaces/default/pods/{name}/eviction", "-f", "-", text=eviction
    )
    wait_for(lambda: len(running(marker)) == 1, "the evicted job to end")
    flag.touch()
    cluster.cut_streams("node2")
    done = sb.finish(process).expect(3)
    assert "its pod was evicted (EvictionByEvictionAPI" in done.jobs["command@node1"]["reason"]
    assert {one["node"] for one in done.results if one["benchmark"] == "command"} == {"node2", "node3"}
    assert "node2 is back" in done.err
    assert done.statuses["command:first@node2"] == "ok"
    judged = judge_interruptions(RunFolder(done.folder).events(), 100, Outage(nodes=9, seconds=1))
    assert sorted((node, one.severity) for node, one in judged.findings) == [
        ("node1", "info"),
        ("node2", "warn"),
    ]


def test_no_pod_outlives_a_killed_run_and_it_can_be_resumed(sb, cluster, start):
    marker, flag = sleeper(), cluster.nodes["node1"].folder.parent / "go"
    config = sb.config({"command": command(f"[ -e {flag} ] || {marker}; echo value=1")})
    process = start("run", "-c", config, "--lease", "6")
    wait_for(lambda: len(running(marker)) == 3, "the jobs")
    time.sleep(7)  # The heartbeats must keep the pods for longer than the lease.
    assert len(running(marker)) == 3
    other = sb(
        "node", "check", "--kubernetes", "-i", GPU_IMAGE, "--limit", "node1", launcher=cluster.launcher
    )
    assert "held by another run of sb" in other.expect(3).out
    process.kill()
    killed = time.time()
    wait_for(lambda: {one["status"]["phase"] for one in cluster.pods().values()} == {"Succeeded"}, "the pods")
    ends = (one["status"]["containerStatuses"][0]["state"]["terminated"] for one in cluster.pods().values())
    last = max(datetime.strptime(one["finishedAt"], "%Y-%m-%dT%H:%M:%S%z").timestamp() for one in ends)
    assert last <= killed + 6 + 1  # Python takes a moment to end.
    assert not running(marker)
    flag.touch()
    assert len(sb("run", "--resume", "out", launcher=cluster.launcher).expect(0).values) == 3


def test_without_the_kernel_log_the_flag_is_named_before_any_load(sb, cluster, start):
    log = cluster.nodes["node1"].root / "dev/kmsg"
    kept = log.rename(log.with_name("kept"))
    try:
        planned = sb.finish(start("accept", "--dry-run", "--limit", "node1,node2"))
        checked = sb.finish(start("node", "check", "--limit", "node1,node2")).expect(3)
    finally:
        kept.rename(log)
    assert "node1: it cannot be accepted without its kernel log" in planned.err
    assert "add --privileged" in verdict(checked)["nodes"]["node1"]["findings"][0]["reason"]
    assert verdict(checked)["nodes"]["node2"]["state"] == "accept"


def test_node_info_shows_the_selected_node(sb, start):
    done = sb.finish(
        start("node", "info", "--selector", "kubernetes.io/hostname=node2", "-o", "json")
    ).expect(0)
    assert len(json.loads(done.out)["topology"]["gpus"]) == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--namespace", "kube-system"],
            "create and get and delete pods, get and create pods/exec, list events;",
        ),
        (["--context", "operatr"], "did you mean 'operator'"),
        (["--selector", "a=b"], "no node of operator has the labels 'a=b'"),
        (["--selector", "a in"], "--selector: unable to parse"),
    ],
)
def test_a_mistake_is_named_before_any_pod_is_made(sb, cluster, flags, message):
    done = sb("accept", "--kubernetes", "--context", "operator", *flags, launcher=cluster.launcher).expect(2)
    assert message in " ".join(done.err.split())
    assert not (sb.folder / "outputs").exists()


@slow
def test_more_nodes_than_a_page_holds(sb, cluster, run):
    status = {"capacity": {GPUS: "8"}, "conditions": [{"type": "Ready", "status": "True"}]}
    named = ({"name": f"far{n}", "labels": {"far": "yes"}} for n in range(1100))
    cluster.create(
        *({"apiVersion": "v1", "kind": "Node", "metadata": one, "status": status} for one in named)
    )
    try:
        assert len(json.loads(run(COUNT, "--dry-run", "-o", "json").expect(0).out)["pods"]) == 1103
    finally:
        cluster.kubectl("delete", "--raw", "/api/v1/nodes?labelSelector=far")


STREAMS = """
import sys
from concurrent.futures import ThreadPoolExecutor
from sb.plan.kubernetes.api import api_of
from sb.runner.process import make_room_for
from sb.runner.transport.loop import Loop
from sb.runner.transport.pod_stream import PodStream

make_room_for(500)
api, paths = api_of("operator"), [f"/api/v1/namespaces/default/pods/node{n % 3 + 1}" for n in range(500)]
with ThreadPoolExecutor(128) as pool:
    streams = list(pool.map(lambda path: PodStream(api.execute(path, "job", ["cat"])), paths))
loop, echoes = Loop(), {}
for number, stream in enumerate(streams):
    stream.watch(loop, lambda data, number=number: echoes.setdefault(number, data))
    stream.write(memoryview(b"%d" % number))
while len(echoes) < len(streams):
    loop.turn(1)
print(sum(data == b"%d" % number for number, data in echoes.items()))
"""


@slow
def test_one_api_server_carries_500_streams_at_once(cluster):
    spec = {"hostNetwork": True, "containers": [{"name": "job", "image": GPU_IMAGE}]}
    for node in NODES:
        cluster.create(
            {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": {"name": node},
                "spec": {**spec, "nodeName": node},
            }
        )
    cluster.kubectl("wait", "--for=condition=Ready", "pods", "--all")
    assert cluster.run(sys.executable, "-c", STREAMS) == "500\n"
