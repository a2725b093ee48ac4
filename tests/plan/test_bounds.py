"""What is too large is refused before it is built, and a large real fleet is far from that."""

from dataclasses import replace

import pytest

from sb import UsageError
from sb.plan import bounds, jobs
from sb.plan.bounds import DOCUMENT
from sb.plan.config import load_config, shipped_configs
from sb.plan.document import leaves
from sb.plan.hosts import Host
from sb.plan.inventory import find_hosts
from sb.plan.jobs import Facts, Plan

ENTRY = "superbench:\n  benchmarks:\n    matmul: {enable: true, modes: [{name: local}]}\n"
MARGIN = 10


def doubling(first, step, times=60):
    return f"a0: &a0 {first}\n" + "".join(
        f"a{n + 1}: &a{n + 1} {step.replace('@', f'a{n}')}\n" for n in range(times)
    )


@pytest.fixture
def small_bounds(monkeypatch):
    """The same refusals, after a hundredth of the counting."""
    for module in ("yaml_text", "interpolation"):
        monkeypatch.setattr(f"sb.plan.{module}.DOCUMENT", replace(DOCUMENT, values=2000, characters=100_000))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("#" * (1 << 20), "over 1 MiB, too large for a config file"),
        (doubling("[1]", "[*@, *@]"), "aliases expanded it has over 2,000 values"),
        (doubling("{b: 1}", "{<<: [*@, *@]}"), "aliases expanded it has over 2,000 values"),
        (doubling("x" * 10_000, "[*@, *@]", 5), "aliases expanded it has over 100,000 characters"),
        ("a: " + "[" * 50 + "]" * 50, "nested over 40 deep"),
        ("a: " + "[" * 1000 + "]" * 1000, "nested over 40 deep"),
        (doubling("x", "'${@}${@}'", 30), "references expanded it has over 2,000 values"),
        (doubling("[x]", "['${@}', '${..@}']", 15), "references expanded it has over 2,000 values"),
        (doubling("x", "'${oc.select:@}${oc.select:@}'", 30), "references expanded it has over"),
        (doubling("x" * 10_000, "'${@}${@}'", 5), "references expanded it has over 100,000 characters"),
        (doubling("x", "'${@}'", 50), "references expanded it is nested over 40 deep"),
    ],
    ids=lambda text: text[:24],
)
@pytest.mark.usefixtures("small_bounds")
def test_a_config_that_grows_without_end(tmp_path, text, complaint):
    (tmp_path / "c.yaml").write_text(ENTRY + text)
    with pytest.raises(UsageError, match=f"c.yaml: .*{complaint}"):
        load_config(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("override", "complaint"),
    [
        ("superbench.var=" + doubling("[1]", "[*@, *@]"), "-C superbench.var: .* over 2,000 values"),
        ("a." * 2000 + "b=1", "nested over 40 deep"),
        ("superbench.var={a: '${.b}', b: '${.a}'}", None),
        ("superbench.benchmarks.matmul.modes.0.proc_num=4097", "at most 4096"),
    ],
    ids=["aliases", "depth", "circle", "ranks"],
)
@pytest.mark.usefixtures("small_bounds")
def test_overrides_are_bounded_too(tmp_path, override, complaint):
    (tmp_path / "c.yaml").write_text(ENTRY)
    with pytest.raises(UsageError, match=complaint or "matmul.timeout: cannot be resolved"):
        load_config(
            tmp_path / "c.yaml", [override, "superbench.benchmarks.matmul.timeout=${superbench.var.a}"]
        )


@pytest.mark.parametrize(
    ("files", "complaint"),
    [
        ({"hosts": "a[1-600]\nb[1-600]\n"}, "hosts: more than"),
        ({"hosts": "[all]\na[1:600]\nb[1:600] x=1\n"}, "hosts:3: more than"),
        ({"hosts": "[all]\nrack[1:999]-n[1:999]\n"}, "hosts:2: more than"),
        ({"hosts": "all:\n  hosts:\n    'n[:999999999]':\n"}, "hosts:3: more than"),
        ({"hosts": "all: {hosts: {a: null, 'n[1:999999999:2]': null}}"}, "hosts:1: more than"),
        ({"hosts/rack1": "n[1:999999999]\n"}, "rack1:1: more than"),
        ({"hosts": doubling("[1]", "[*@, *@]")}, "hosts: with its aliases expanded"),
        ({"hosts": "n1\n", "group_vars/all.yml": doubling("[1]", "[*@, *@]")}, "all.yml: with its aliases"),
        ({"hosts": "n1\n" * 5000}, "too large for a host file"),
    ],
)
def test_an_inventory_that_grows_without_end_never_reaches_ansible(tmp_path, monkeypatch, files, complaint):
    for module in ("inventory", "ansible.checks"):
        monkeypatch.setattr(f"sb.plan.{module}.MOST_HOSTS", 1000)
        monkeypatch.setattr(
            f"sb.plan.{module}.INVENTORY", replace(bounds.INVENTORY, file_bytes=10_000, values=2000)
        )
    monkeypatch.setattr("sb.plan.ansible.reader._listed", None)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=complaint):
        find_hosts(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("modes", "complaint"),
    [
        ("[{pattern: {type: pair-wise}}]", "1,249,975,000 jobs on 50,000 nodes"),
        (str([{}] * 101), "5,050,000 jobs outside patterns on 50,000 nodes"),
    ],
    ids=["pairs", "single nodes"],
)
def test_too_many_jobs(tmp_path, modes, complaint):
    (tmp_path / "c.yaml").write_text(ENTRY)
    config = load_config(tmp_path / "c.yaml", [f"superbench.benchmarks.matmul.modes={modes}"])
    with pytest.raises(UsageError, match=f"makes {complaint}.*--limit.*matmul makes the most"):
        Plan(config, [Host("n")] * 50_000).check()


@pytest.mark.parametrize("name", shipped_configs())
def test_each_shipped_config_is_clean_and_far_inside_the_bounds_on_4096_nodes(name, monkeypatch):
    config = load_config(f"{name}.yaml")
    assert not config.warnings
    assert all(workload.benchmark for entry in config.entries for workload in entry.workloads)
    # As saved, since a resumed run reads that.
    assert len(config.as_yaml()) * MARGIN < DOCUMENT.file_bytes
    assert len(list(leaves(config.saved))) * MARGIN < DOCUMENT.values
    for bound in ("MOST_JOBS", "MOST_JOBS_AT_ONCE"):
        monkeypatch.setattr(jobs, bound, getattr(bounds, bound) // MARGIN)
    hosts = [Host(f"gpu{number}") for number in range(4096)]
    assert Plan(config, hosts, facts={host.name: Facts(gpus=8, adapters=8) for host in hosts}).check() == []
