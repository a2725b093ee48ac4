"""Files that other people wrote. They are only parsed."""

import pytest

from sb import UsageError
from sb.node.cabling import read_ibnetdiscover
from sb.plan.config import load_config
from sb.plan.describe import described_jobs
from sb.plan.hosts import Host
from sb.plan.inventory import find_hosts
from sb.plan.jobs import Plan

BROKEN = {
    "azure_ndv5.yaml": "undefined alias",
    "hygon-bw1000.yaml": "array_size: not a parameter of gpu-stream",  # only its fork has it
    "lisa-v100-template.yaml": "placeholder",
    "v0.2.1/HPE-MI100/amd_mi100_hpe.yaml": r"write mem_type: \[dtoh\]",
}


def test_every_config_plans_or_says_how_it_is_broken(corpus):
    files = [*corpus.glob("superbench/[cp]*/**/*.yaml"), *corpus.glob("superbench-users/*.yaml")]
    configs = [path for path in files if "rule" not in path.name]
    assert len(configs) > 20
    for path in configs:
        if complaint := next((said for name, said in BROKEN.items() if path.match(name)), None):
            with pytest.raises(UsageError, match=complaint):
                load_config(path)
            continue
        plan = Plan(load_config(path), [Host("a"), Host("b")])
        assert plan.check() == []
        assert {job["benchmark"] for job in described_jobs(plan)} == {
            entry.key for entry in plan.config.entries
        }


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("inventories/bluebanquise-quoted-lists.ini", 5),
        ("inventories/deepops-large-slurm.ini", 10),
        ("inventories/fgci-inline-comments.ini", 10),
        ("inventories/gearshift-ranges.yml", 17),
        ("inventories/k3s-addresses.yml", 3),
        ("inventories/ranges-empty-group.ini", 7),
        ("inventories/superbench-user.ini", 2),
        ("hostfiles/addresses-no-final-newline.txt", 2),
        ("hostfiles/names-slots.txt", 2),
        ("hostfiles/plain.txt", 10),
    ],
)
def test_inventories(corpus, name, count):
    assert len(find_hosts(corpus / name)) == count


@pytest.mark.parametrize(
    ("name", "one", "other", "cables"),
    [
        ("small", "RMD701091901003", "RMD701091901019", 2),
        ("small", "RMD701091901003", "RMD701091901053", 4),
        ("small", "RMD701091901003", "RMD701091906053", 6),
        ("ports", "o0001", "o0002", 2),
        ("ports", "o0001", "p0001", None),
        ("large", "a08-p1-dgx-04-c01", "a08-p1-dgx-04-c02", 2),
    ],
)
def test_distances_in_real_fabrics(corpus, name, one, other, cables):
    cabling = read_ibnetdiscover(corpus / f"infiniband/ibnetdiscover-{name}.log")
    switches = cabling.locate([one, other], {})
    assert cabling.distance(switches[one], switches[other]) == cables
