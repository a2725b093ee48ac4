"""A contract, from its file to its clauses and the sign-off, on the simulated cluster."""

import re
from dataclasses import replace

import pytest

from sb.accept.measurable import measurable_by
from sb.accept.suite import checks_of
from sb.errors import Exit, UsageError
from sb.plan.config import load_config
from sb.report.acceptance.data import ReportData
from sb.report.acceptance.page import as_html
from sb.report.acceptance.tables import as_markdown
from sb.results.findings import Finding
from sb.results.units import converted
from sb.verdict.contract.file import refuse_unmeasurable
from sb.verdict.settings.waivers import Waiver
from sb.verdict.stored import CriteriaFlags, judge_results
from tests.support.campaign import Cluster, Fault, Job, shipped

GEMM, FLEET = "gemm-flops/bf16_tc_flops", "nccl-bw:fleet/allreduce_.*_busbw"
FEW = ("gemm-flops", "gpu-burn")


def floor(metrics, least):
    return f"floors: [{{metrics: '{metrics}', least: {least}}}]"


def clauses(verdict):
    return {one.clause: one.met for one in verdict.contract.clauses}


def measured(verdict, name):
    return next(one.measured for one in verdict.contract.clauses if one.clause == name)


@pytest.mark.parametrize(
    ("value", "unit", "wanted", "result"),
    [
        (650, "TFLOPS", "GFLOPS", 650_000),
        (0.65, "PFLOP/s", "TFLOPS", 650),
        (400, "Gb/s", "GB/s", 50),
        (1, "GiB/s", "MB/s", 1073.741824),
        (5, "samples/s", "samples/s", 5),
        (650, "TFLOPS", "GB/s", None),
        (50, "", "GB/s", None),
    ],
)
def test_units(value, unit, wanted, result):
    assert converted(value, unit, wanted) == result


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("burnin: 8h", "contract.burnin: unknown key; did you mean 'burn_in'"),
        ("burn_in: 8", "contract.burn_in: '8' is not a length of time"),
        ("nodes: {ordered: 4, accepted: 5}", "contract.nodes.accepted: is more than the 4 ordered"),
        ("hardware: {driver: '(580'}", "contract.hardware.driver: '(580' is not a regular expression"),
        ("hardware: {gpus: 0}", "contract.hardware.gpus: must be at least 1"),
        (floor(GEMM, "fast"), "contract.floors[0].least: needs a number above 0"),
        (floor(GEMM, "650 GB/s"), f"'650 GB/s' does not fit {GEMM}, which is in GFLOPS"),
        (floor(GEMM, "650"), f"'650' does not fit {GEMM}, which is in GFLOPS"),
        (floor("gemm-flops/bf16_flops", "650 TFLOPS"), f"the nearest metric is {GEMM}"),
        (
            floor("nccl-bw:fleet/allreduce_2147483648_busbw", "90 GB/s"),
            "largest size of a sweep is judged; the nearest metric is nccl-bw:fleet/allreduce_8589934592_busbw",
        ),
    ],
)
def test_a_mistake_is_named(order, text, message):
    metrics = [one for check in shipped()[0] for one in measurable_by(check)]
    with pytest.raises(UsageError, match=re.escape(message)):
        refuse_unmeasurable(order(text), metrics, "order.yaml")


def test_what_the_shipped_suite_measures_is_known_beforehand():
    cluster, metrics = Cluster(3).accept(), [one for check in shipped()[0] for one in measurable_by(check)]
    names = {one.name for one in judge_results(cluster.save(), CriteriaFlags())[0].series()}
    unknown = {name.partition("/")[0] for name in names - {one.name for one in metrics}}
    assert unknown <= {one.name.partition("/")[0] for one in metrics if one.is_open}


def test_a_size_below_the_sweeps_largest_is_refused(order):
    config = load_config(
        "accept", ["superbench.benchmarks.nccl-bw.parameters={maxbytes: 16G, stepfactor: 2}"]
    )
    metrics = [one for check in checks_of(config, config) for one in measurable_by(check)]
    with pytest.raises(UsageError, match="nccl-bw/allreduce_17179869184_busbw"):
        refuse_unmeasurable(order(floor("nccl-bw/allreduce_8589934592_busbw", "200 GB/s")), metrics, "")


@pytest.mark.parametrize(
    ("nodes", "code"),
    [
        ("nodes: {ordered: 6, accepted: 5}", Exit.OK),
        ("nodes: {ordered: 6}", Exit.FAILED),
        ("name: all must pass", Exit.FAILED),
        ("nodes: {ordered: 8, accepted: 7}", Exit.INCOMPLETE),
    ],
)
def test_the_exit_code_follows_the_number_of_nodes(order, nodes, code):
    cluster = Cluster(6, [Fault("gpu", "n0002", 3)], only=FEW)
    verdict = cluster.accept(contract=order(f"{nodes}, {floor(GEMM, '200 TFLOPS')}")).verdict
    assert (cluster.troubled, verdict.state, verdict.exit_code) == ({"n0002": "reject"}, "reject", code)
    assert verdict.as_json()["contract"]["met"] == {Exit.OK: True, Exit.FAILED: False}.get(code)


def test_a_floor_rejects_what_peers_would_pass_unless_it_is_waived(order):
    contract = order(floor(GEMM, "0.25 PFLOPS"))

    def even(check, nodes, job):
        values = [{**one, "value": 260_000 - 11_000 * (nodes == ("n0001",))} for one in job.values]
        return replace(job, values=values)

    verdict = Cluster(4, only=FEW, script=even).accept(contract=contract).verdict
    assert verdict.states["n0001"] == "reject"
    assert "(the contract's floor)" in str(verdict.findings["n0001"][0].evidence)
    assert clauses(verdict) == {"nodes": False, GEMM: False}
    waivers = (Waiver("as agreed", "n0001"),)
    verdict = Cluster(4, only=FEW, script=even).accept(contract=contract, waivers=waivers).verdict
    assert clauses(verdict) == {"nodes": True, GEMM: True}
    assert measured(verdict, GEMM) == "0.249 PFLOPS, the slowest on 4 nodes; waived on n0001"


def test_no_clause_is_met_for_lack_of_evidence(order):
    text = f"hardware: {{driver: '^580'}}, burn_in: 1h, {floor('gemm-flops/fp8_tc_flops', '1 TFLOPS')}"
    verdict = Cluster(3, only=FEW).accept(contract=order(text)).verdict
    assert set(clauses(verdict).values()) == {None}
    assert (set(verdict.states.values()), verdict.exit_code) == ({"incomplete"}, Exit.INCOMPLETE)


@pytest.mark.parametrize(
    ("hardware", "met"),
    [
        ("gpu_model: A100, gpus: 8, rdma_ports: 8, rdma_rate: 200, driver: '^580\\.'", True),
        ("gpu_model: H100", False),
        ("gpus: 16", False),
        ("rdma_ports: 9", False),
        ("rdma_rate: 400", False),
        ("driver: '^570\\.'", False),
    ],
)
def test_hardware_is_held_against_each_node(order, hardware, met):
    cluster = Cluster(2, only=FEW, surveyed=replace(Cluster(1).topology, versions={"driver": "580.65.06"}))
    verdict = cluster.accept(contract=order(f"hardware: {{{hardware}}}")).verdict
    assert set(clauses(verdict).values()) == {met}
    assert set(verdict.states.values()) == {"accept" if met else "reject"}


def test_a_waived_port_does_not_count_against_the_ordered_ones(order):
    whole = Cluster(1).topology
    down = replace(whole.nics[3], ports=[replace(whole.nics[3].ports[0], state="DOWN")])
    cluster = Cluster(1, only=FEW, surveyed=replace(whole, nics=[*whole.nics[:3], down, *whole.nics[4:]]))
    cluster.record.set_nodes(cluster.names)
    cluster.record.add_first_health("n0000", [Finding("mlx5_3 port 1", "reject", "port-state", "down", "")])
    waivers = (Waiver("to be cabled", "n0000", "mlx5_3"),)
    verdict = cluster.accept(contract=order("hardware: {rdma_ports: 8}"), waivers=waivers).verdict
    assert (verdict.exit_code, measured(verdict, "rdma_ports")) == (0, "7 on 1 node; waived on n0000")
    assert cluster.accept(contract=order("hardware: {rdma_ports: 9}"), waivers=waivers).verdict.exit_code == 1


@pytest.mark.parametrize(("least", "met"), [("1200 Gb/s", True), ("300 GB/s", False)])
def test_a_slow_group_breaks_the_contract_and_rejects_no_node(order, least, met):
    cluster = Cluster(6, [Fault("gpu", "n0002", 3)], only=("gemm-flops", "nccl-bw:fleet"))
    verdict = cluster.accept(contract=order(f"nodes: {{accepted: 5}}, {floor(FLEET, least)}")).verdict
    assert (cluster.troubled, clauses(verdict)) == ({"n0002": "reject"}, {"nodes": True, FLEET: met})
    assert measured(verdict, FLEET).endswith("across 5 nodes")
    assert met or verdict.fabric[0][1].reason.endswith("measured 3 times")
    cluster.accept(contract=cluster.criteria.contract, recheck=True)
    assert len(cluster.record.visits["n0000"]) == 1


def test_a_rejected_path_breaks_a_contract_that_does_not_name_it(order):
    cluster = Cluster(4, [Fault("pair", "n0000 n0001", None, 0)], only=("pytorch-gpt2-medium",))
    verdict = cluster.accept(contract=order("nodes: {accepted: 2}")).verdict
    assert (clauses(verdict)["fabric"], verdict.exit_code) == (False, Exit.FAILED)


def test_a_stored_acceptance_is_judged_by_its_contract_or_by_another(order, tmp_path):
    folder = Cluster(3, only=FEW).accept(burn_in=3600, contract=order("burn_in: 1h"))
    path, other = folder.save(), CriteriaFlags(contract=tmp_path / "order.yaml")
    assert clauses(judge_results(path, CriteriaFlags())[1]) == {"nodes": True, "burn_in": True}
    order("burn_in: 2h")
    assert judge_results(path, other)[1].exit_code == Exit.INCOMPLETE
    order(floor(GEMM, "400 TFLOPS"))
    assert judge_results(path, other)[1].exit_code == Exit.FAILED
    order(floor("gemm-flops/bf16", "400 TFLOPS"))
    with pytest.raises(UsageError, match=f"the nearest metric is {GEMM}"):
        judge_results(path, other)


@pytest.mark.parametrize("is_waived", [False, True])
def test_a_recheck_repeats_only_what_warned(is_waived):
    runs, waivers = [], (Waiver("known", "n0001"),) * is_waived

    def slow_now_and_then(check, nodes, job):
        runs.extend([1] if (check.name, nodes) == ("gemm-flops", ("n0001",)) else [])
        is_slow = check.name == "gemm-flops" and nodes == ("n0001",) and len(runs) in (1, 3, 5, 7)
        return job.scaled(0.7, 2) if is_slow else job

    cluster = Cluster(8, only=FEW, script=slow_now_and_then).accept(burn_in=60, waivers=waivers)
    assert cluster.troubled == {"n0001": "warn"}
    cluster.batches, cluster.script = [], None
    cluster.accept(recheck=True, waivers=waivers)
    assert cluster.joined("n0001") == ([] if is_waived else ["gemm-flops"])
    assert cluster.troubled == ({"n0001": "warn"} if is_waived else {})


def test_the_sign_off_shows_every_clause_and_keeps_text_as_text(order):
    contract = order(f"name: '<b>Order</b> | 1', nodes: {{accepted: 3}}, {floor(GEMM, '200 TFLOPS')}")
    cluster = Cluster(5, [Fault("gpu", "n0001", 3), Fault("gpu", "n0002", 4)], only=FEW)
    cluster.accept(contract=contract, waivers=(Waiver("<i>agreed</i>", "n0002", "GPU 4"),))
    first, *_ = cluster.record.visits["n0000"]
    first.serials = {"GPU 0": "NEW7"}
    cluster.record.visits["n0000"].insert(0, replace(first, serials={"GPU 0": "OLD7"}))
    subject = ReportData(path := cluster.save(), *judge_results(path, CriteriaFlags()))
    for text in as_html(subject), as_markdown(subject):
        assert not re.search("<b>Order|<i>agreed", text)
        signed, appendix = text.split("Signature")[0], text.partition("Replaced parts")[2]
        wanted = ("The contract is met", "at least 200 TFLOPS", "n0002 GPU 4", "agreed", "none was asked for")
        assert [one for one in wanted if one not in signed] == []
        assert "OLD7" in appendix.partition("Accepted parts")[0]


RAILS, ON_RAILS = "ib-traffic/.*", ("nccl-bw", "ib-traffic", "nccl-bw:pairs", "nccl-bw:fleet")


def test_a_floor_on_pairs_is_broken_by_slow_links_between_fast_rails(order):
    cluster = Cluster(8, leaf_size=4, across_leaves=0.6, only=("ib-traffic",), noise=0.3)
    verdict = cluster.accept(contract=order(floor(RAILS, "150 Gb/s"))).verdict
    assert (clauses(verdict)[RAILS], cluster.troubled) == (False, {})
    assert re.fullmatch(r"11\d\.\d Gb/s, .*; rejected for it: spine", measured(verdict, RAILS))


@pytest.mark.parametrize("kind", ["link", "send"])
def test_a_waived_rail_below_a_floor_is_stated_and_kept_out_of_large_jobs(order, kind):
    cluster = Cluster(6, [Fault(kind, "n0004", 3, 0.5)], only=ON_RAILS, noise=0.3)
    cluster.accept(contract=order(floor(RAILS, "150 Gb/s")), waivers=(Waiver("agreed", "n0004", "mlx5_3"),))
    assert (cluster.troubled, cluster.verdict.exit_code) == ({"n0004": "warn"}, 0)
    stated = r"9\d\.\d+ Gb/s, the slowest on 6 nodes, in ib_write_bw_\S+; waived on n0004"
    assert re.fullmatch(stated, measured(cluster.verdict, RAILS))
    signed = as_markdown(ReportData(folder := cluster.save(), *judge_results(folder, CriteriaFlags())))
    not_tested = signed.partition("### Not tested")[2].partition("###")[0]
    assert "On n0004: nccl-bw:fleet |" in not_tested


def test_a_node_that_is_waived_for_slowing_its_groups_holds_up_no_other(order):
    cluster = Cluster(6, [Fault("crowded", "n0004", None, 0.7)], only=("nccl-bw", "nccl-bw:fleet"), noise=0.3)
    cluster.accept(contract=order(floor(FLEET, "170 GB/s")), waivers=(Waiver("agreed", "n0004"),))
    assert (cluster.troubled, cluster.verdict.exit_code) == ({"n0004": "warn"}, 0)
    assert measured(cluster.verdict, FLEET).endswith(
        "across 5 nodes, without n0004 because of a waived fault"
    )


def test_one_congested_run_breaks_no_floor(order):
    congested = iter([True])
    cluster = Cluster(
        6,
        only=("nccl-bw:fleet",),
        script=lambda check, nodes, job: job.scaled(0.88) if next(congested, False) else None,
        noise=0.3,
    )
    contract = order(floor(FLEET, "170 GB/s"))
    assert clauses(cluster.accept(seconds=75, contract=contract).verdict)[FLEET] is None
    assert clauses(cluster.accept(contract=contract).verdict)[FLEET] is True


@pytest.mark.parametrize(("shares", "met"), [((1, 0.9, 1), True), ((0.9,), None), ((0.9, 0.9, 0.9), False)])
def test_each_repeat_of_a_plain_run_counts_for_a_floor_across_nodes(order, tmp_path, shares, met):
    def repeated(check, nodes, job):
        values = (one | {"repeat": n} for n, share in enumerate(shares) for one in job.scaled(share).values)
        return replace(job, values=list(values))

    cluster = Cluster(6, script=repeated, noise=0.3)
    cluster.run(next(one for one in shipped()[0] if one.name == "nccl-bw:fleet"), [cluster.names])
    for path in cluster.folder.path.glob("nodes/*/sys_info.json"):  # They describe no healthy machine.
        path.unlink()
    order(floor(FLEET, "175 GB/s"))
    _, verdict, _ = judge_results(cluster.folder.path, CriteriaFlags(contract=tmp_path / "order.yaml"))
    assert clauses(verdict)[FLEET] is met


def test_the_burn_in_clause_names_a_node_that_lacks_it_or_failed_in_it(order):
    failures = iter([Job([], "failed", "unknown", "it crashed")])
    cluster = Cluster(4, only=FEW, script=lambda check, *_: check.stage == "burn-in" and next(failures, None))
    cluster.lost, contract = {"n0003": "no route"}, order("nodes: {accepted: 3}, burn_in: 1h")
    assert measured(cluster.accept(burn_in=3600, contract=contract).verdict, "burn_in").endswith(
        "repeated on n0000"
    )
    unburned, waivers = Cluster(3, only=("gemm-flops",)), (Waiver("no time", check="left-out"),)
    verdict = unburned.accept(contract=contract, waivers=waivers).verdict
    assert measured(verdict, "burn_in") == "only 0s on n0000, n0001, n0002"
    assert clauses(verdict)["burn_in"] is None


@pytest.mark.parametrize(("needed", "met"), [(3, True), (4, None)])
def test_a_waiver_does_not_make_an_unreachable_node_count_as_delivered(order, needed, met):
    cluster, waivers = Cluster(4, only=FEW), (Waiver("away", "n0003", check="unreachable"),)
    cluster.lost, contract = {"n0003": "no route"}, order(f"nodes: {{accepted: {needed}}}, burn_in: 1h")
    verdict = cluster.accept(burn_in=3600, contract=contract, waivers=waivers).verdict
    assert (verdict.states["n0003"], clauses(verdict)) == ("warn", {"nodes": met, "burn_in": True})
    assert measured(verdict, "nodes").endswith("1 not fully tested")


def test_a_version_without_quotes_keeps_its_digits(order):
    hardware = order("hardware: {driver: 580.90, gpus: 8, rdma_rate: 400}").hardware
    assert (hardware.driver, hardware.gpus, hardware.rdma_rate) == ("580.90", 8, 400)


@pytest.mark.parametrize(("ordered", "stated", "met"), [(8, 7, False), (9, 10, True)])
def test_storage_ports_count_only_beyond_the_rails(order, ordered, stated, met):
    whole = Cluster(1).topology
    down = replace(whole.nics[3], ports=[replace(whole.nics[3].ports[0], state="DOWN")])
    ports = [replace(whole.nics[0].ports[0], link_layer="Ethernet")]
    storage = [replace(whole.nics[0], name=f"st{n}", pci=f"0000:f{n}:00.0", ports=ports) for n in range(3)]
    node = replace(whole, nics=[*whole.nics[:3], down, *whole.nics[4:], *storage])
    contract = order(f"hardware: {{rdma_ports: {ordered}}}")
    verdict = Cluster(1, only=FEW, surveyed=node).accept(contract=contract).verdict
    assert measured(verdict, "rdma_ports").startswith(f"{stated} on 1 node")
    assert clauses(verdict)["rdma_ports"] is met


@pytest.mark.parametrize(("speed", "met"), [(1, True), (0.85, False)])
def test_a_floor_across_nodes_holds_for_each_kind_of_node(order, speed, met):
    faults = [Fault("crowded", f"n000{number}", None, speed) for number in range(4, 8)]
    cluster = Cluster(8, faults, only=("nccl-bw", "nccl-bw:fleet"), other_cpu=(4, 5, 6, 7))
    contract = order("floors: [{metrics: 'nccl-bw:fleet/allreduce_.*_busbw', least: 170 GB/s}]")
    assert cluster.accept(contract=contract).verdict.contract.met is met
