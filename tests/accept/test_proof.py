"""`sb accept` signs off nothing that it has not proved. All goes through the command line."""

import json
import shlex

import pytest
import yaml

from tests.support.cli import command, entry
from tests.support.in_process import AllInProcessSb

QUICK = {"accept": {"seconds": 0.1}}
PAIRS = {"pattern": {"type": "pair-wise"}}

# It stands in for a benchmark of links: each job gives what `links.json` has for its nodes.
PLUGIN = """
import json, pathlib
from dataclasses import dataclass
import sb

@dataclass(frozen=True)
class Params:
    folder: str = ""

@sb.benchmark("link", gpu=None)
def link(params: Params, ctx: sb.Context):
    rates = json.loads(pathlib.Path(params.folder, "links.json").read_text())
    nodes = ctx.place.nodes
    if rates.get("skip"):
        raise sb.NotApplicable("it has no such link")
    leaves = {node[0] for node in nodes}
    on_path = [rates.get(f"uplinks {leaf}", 999) for leaf in leaves if len(leaves) > 1]
    on_path.append(rates.get("+".join(sorted(nodes)), 999))
    yield sb.Metric("bw", min([*on_path, *(rates.get(node, rates["all"]) for node in nodes)]), "GB/s", "higher")
"""


@pytest.fixture
def sb(sb):
    return AllInProcessSb(**vars(sb))


def accept(sb, benchmarks, *flags, nodes="abcd", **section):
    sb.config({name: {**one, **QUICK} for name, one in benchmarks.items()}, **section)
    hosts = sb.local_nodes(*nodes) if nodes else []
    run = sb.apart if "plugins" in section else sb
    return run("accept", "-c", "config.yaml", *hosts, "--output-dir", "out", *flags)


def accept_links(sb, rates, *flags, mode=PAIRS, nodes="abcd"):
    sb.write("links.json", json.dumps(rates))
    plugins = [str(sb.write("link.py", PLUGIN))]
    checks = {"command": command("echo value=100"), "link": entry({"folder": str(sb.folder)}, **mode)}
    return accept(sb, checks, *flags, nodes=nodes, plugins=plugins)


def limits(sb, metrics, least, **kind):
    types = {"ordered": {**kind, "floors": [{"metrics": metrics, "least": least}]}}
    return "--limits", sb.write("limits.yaml", yaml.safe_dump({"types": types}))


def verdict(sb):
    return json.loads((sb.folder / "out/verdict.json").read_text())


def states(sb):
    return "".join(found["state"][0] for found in verdict(sb)["nodes"].values())


def by_node(*values):
    return command(f"echo value=$(echo {' '.join(map(str, values))} | cut -d' ' -f$((NODE_RANK + 1)))")


@pytest.mark.parametrize(
    ("rates", "code", "expected"),
    [
        ({"all": 188}, 1, "rrrr"),
        ({"all": 365, "c": 355}, 1, "aara"),
        pytest.param({"all": 365}, 0, "aaaa", marks=pytest.mark.slow),
    ],
)
def test_a_floor_across_nodes_holds(sb, rates, code, expected):
    done = accept_links(sb, rates, *limits(sb, "link/bw", 360)).expect(code)
    assert states(sb) == expected
    assert ("the floor of 360 GB/s" in done.out) == bool(code)


def test_one_pair_below_the_floor_is_measured_again(sb):
    accept_links(sb, {"all": 365, "a+b": 350}, *limits(sb, "link/bw", 360), nodes="abc").expect(1)
    assert (states(sb), verdict(sb)["fabric"][0]["nodes"]) == ("aaa", ["a", "b"])


@pytest.mark.parametrize(("counts", "expected"), [((0, 0, 0), "aaa"), ((0, 500, 0), "ara")])
def test_a_limit_on_a_count_of_errors_holds(sb, counts, expected):
    errors = by_node(*counts)
    errors["parameters"]["metrics"] = {
        "errors": {"regex": r"value=(\d+)", "unit": "errors", "better": "lower"}
    }
    checks, flags = {"command": by_node(9, 9, 9), "command:count": errors}, limits(sb, "command/errors", 5)
    accept(sb, checks, *flags, nodes="abc").expect("r" in expected)
    assert states(sb) == expected
    for name in ("campaign.json", "verdict.json"):
        (sb.folder / "out" / name).unlink()
    sb("result", "verdict", "-d", "out", *flags).expect("r" in expected)
    assert states(sb) == expected


def test_a_time_of_zero_is_no_count_however_its_unit_is_spelt(sb):
    time = by_node(0, 0, 0)
    time["parameters"]["metrics"] = {"took": {"regex": r"value=(\d+)", "unit": "Seconds", "better": "lower"}}
    accept(sb, {"command": by_node(9, 9, 9), "command:time": time}, nodes="abc").expect(3)


def test_a_floor_holds_for_the_job_across_all_nodes(sb):
    everyone = {"pattern": {"type": "all-nodes"}}
    done = accept_links(sb, {"all": 188}, *limits(sb, "link/bw", 360), mode=everyone).expect(1)
    (finding,) = verdict(sb)["fabric"]
    assert (finding["severity"], finding["value"], finding["expected"]) == ("reject", 188, 360)
    assert "a + b + c + d: group" in done.out


@pytest.mark.parametrize(
    ("metrics", "kind", "complaint"),
    [
        ("command/valeu", {}, "floor on command/valeu"),
        ("command/value", {"gpu": "H1OO"}, "no type in the limits"),
    ],
)
def test_a_floor_that_matches_nothing_leaves_the_nodes_incomplete(sb, metrics, kind, complaint):
    done = accept(sb, {"command": command("echo value=100")}, *limits(sb, metrics, 50, **kind)).expect(3)
    assert states(sb) == "iiii"
    assert complaint in done.out


def test_a_floor_on_a_latency_rejects(sb):
    latency = {"ping_lat": {"regex": r"value=(\S+)", "unit": "us", "better": "lower"}}
    accept(sb, {"command": command("echo value=90", latency)}, *limits(sb, "command/ping_lat", 10)).expect(1)
    assert states(sb) == "rrrr"


@pytest.mark.parametrize(
    ("values", "expected"), [((100, 0, 0), "wii"), ((0, 0, 0), "iii"), ((-1, 9, 9), "iaa")]
)
def test_zero_is_no_proof(sb, values, expected):
    accept(sb, {"command": by_node(*values)}, nodes="abc").expect(3)
    assert states(sb) == expected


def test_zero_errors_are_a_good_result_and_zero_time_is_none(sb):
    def lower(unit):
        return command("echo value=0", {"x": {"regex": r"value=(\S+)", "unit": unit, "better": "lower"}})

    done = accept(
        sb, {"command": by_node(5, 5, 5, 5), "command:errors": lower(""), "command:wait": lower("ms")}
    )
    assert (done.code, states(sb)) == (3, "iiii")
    findings = verdict(sb)["nodes"]["a"]["findings"]
    assert [one["metric"] for one in findings if one["severity"] != "info"] == ["command:wait/x"]


@pytest.mark.parametrize(
    "mode", [{}, PAIRS, pytest.param({"pattern": {"type": "all-nodes"}}, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("rates", [{"skip": True}, {"all": 0}])
def test_a_required_check_that_is_skipped_or_reads_zero_accepts_nobody(sb, rates, mode):
    accept_links(sb, rates, mode=mode, nodes="abc").expect(3)
    assert states(sb) == "iii"


def test_a_check_that_only_passes_or_fails_needs_no_value(sb):
    accept(sb, {"command": by_node(5, 5, 5, 5), "command:mounted": command("true", {})}).expect(0)


@pytest.mark.parametrize("counted", [True, False], ids=["today's folder", "a folder without counts"])
def test_lost_results_are_no_proof(sb, counted):
    done = accept(sb, {"command": by_node(100, 100, 50, 100)}).expect(1)
    (done.folder / "results.jsonl").write_text("")
    if not counted:
        jobs = [
            {name: one for name, one in job.items() if name != "values"} for job in done.lines("jobs.jsonl")
        ]
        (done.folder / "jobs.jsonl").write_text("".join(f"{json.dumps(job)}\n" for job in jobs))
    sb("accept", "--resume", "out").expect(1 if counted else 3)
    assert states(sb) == ("aara" if counted else "iiii")


@pytest.mark.parametrize("nothing", ["NaN", "null", "Infinity"])
def test_a_summary_without_numbers_on_most_nodes_accepts_none_of_them(sb, nothing):
    line = '{{"node": "{}", "mem-bw/h2d_bw": 25, "gemm-flops/fp32_flops": {}}}\n'.format
    data = sb.write("out/fleet.jsonl", line("a", 18000) + "".join(line(node, nothing) for node in "bcd"))
    sb("result", "verdict", "-d", data).expect(3)
    assert states(sb) == "aiii"


def test_rejected_uplinks_lead_every_account_of_the_verdict(sb):
    names = [f"{leaf}{number}" for leaf in "xyz" for number in "123"]
    leaves = sb.write("topology.conf", "".join(f"SwitchName={leaf} Nodes={leaf}[1-3]\n" for leaf in "xyz"))
    done = accept_links(sb, {"all": 100, "uplinks y": 30}, "--topology", leaves, nodes=names).expect(1)
    assert (verdict(sb)["state"], states(sb)) == ("reject", "a" * 9)
    assert "The fabric is rejected: uplinks of y. 9 nodes: 9 accept." in done.out
    page = (done.folder / "report.html").read_text()
    assert "<h1>Fabric rejected: uplinks of y</h1>" in page
    assert '<li class="reject"><strong>1</strong>' in page
    assert 'sb_state{state="reject"} 1' in (done.folder / "metrics.prom").read_text()
    (evidence,) = (path.read_text() for path in (done.folder / "evidence").iterdir())
    assert "Nodes      y1, y2, y3" in evidence
    assert "Measured   30 GB/s\nExpected   100 GB/s" in evidence
    assert "superbench.enable=link" in evidence
    assert "The fabric is rejected" in sb("result", "verdict", "-d", "out").expect(1).out
    assert "Fabric rejected" in sb("result", "report", "-d", "out", "--format", "md").expect(0).err


@pytest.mark.parametrize("name", ["command:nfs@scratch", "command:a#2+b"])
def test_any_entry_name_is_judged(sb, name):
    done = accept(sb, {name: command("test $NODE_RANK != 2 && echo value=1")}).expect(1)
    assert (states(sb), verdict(sb)["campaign"]["left_out"]) == ("aara", {})
    line = (done.folder / "evidence/c.txt").read_text().partition("Reproduce")[2].partition("\n")[0]
    assert shlex.split(line)[-1] == f"superbench.enable={name}"


@pytest.mark.parametrize("given", [pytest.param("abcde", marks=pytest.mark.slow), "de"])
def test_new_hosts_join_a_resumed_acceptance(sb, given):
    first = accept_links(sb, {"all": 100, "e": 40}, nodes="abc").expect(0).lines("jobs.jsonl")
    done = sb("accept", "--resume", "out", *sb.local_nodes(*given)).expect(1)
    assert states(sb) == "aaaar"
    assert all({"d", "e"} & {*job["nodes"]} for job in done.lines("jobs.jsonl")[len(first) :])
    sb("accept", "--resume", "out").expect(1)
    assert states(sb) == "aaaar"


def test_a_resumed_run_says_which_hosts_it_does_not_take(sb):
    sb.run({"command": command("echo value=1")}, *sb.local_nodes("a")).expect(0)
    assert "does not have b" in sb("run", "--resume", "out", *sb.local_nodes("a", "b")).expect(0).err


@pytest.mark.parametrize("verb", ["accept", "run"])
def test_nodes_with_nothing_deployed_come_with_a_command_that_works(sb, verb):
    sb.config({"command": {**command("echo value=1"), **QUICK}})
    hosts = sb.local_nodes("a", "b")[1:]
    done = sb(verb, "-c", "config.yaml", *hosts, "--output-dir", "out").expect(3)
    said = done.out + done.err
    assert "a cannot run jobs: nothing is deployed on it" in said
    assert "scontrol" not in done.everything_written()
    commands = [line.strip() for line in said.splitlines() if line.startswith("  sb ")]
    assert commands[0] == "sb deploy -f local.ini --limit a,b"
    assert sb(*shlex.split(commands[-1])[1:]).expect(0).values == {("a", 0): 1, ("b", 0): 1}
    assert json.loads((done.folder / "plan.json").read_text())["inside"] == "venv"
