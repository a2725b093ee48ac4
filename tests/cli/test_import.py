"""`sb result import`."""

import json

import pytest

from tests.benchmarks.test_nccl import LOG
from tests.benchmarks.test_supplier_logs import BURN


def import_(sb, *arguments, tool="nccl-tests"):
    return sb("result", "import", "--tool", tool, "--output-dir", "out", *arguments)


def test_each_run_is_a_job_and_a_failed_one_fails(sb):
    text = LOG + LOG.replace("0 OK", "2 FAILED")
    done = import_(sb, sb.write("pair.log", text)).expect(1)
    assert done.statuses == {"nccl-bw@left+right": "ok", "nccl-bw#2@left+right": "failed"}
    assert done.jobs["nccl-bw#2@left+right"]["cause"] == "wrong-data"
    assert {(r["node"], *r["peers"]) for r in done.results} == {("left", "right"), ("right", "left")}
    assert done.summary["right"]["nccl-bw/allreduce_1048576_busbw"] == 20
    assert done.summary["right"]["nccl-bw/return_code"] == 3
    assert {(done.folder / job["log"]).read_text() for job in done.jobs.values()} == {text}
    assert "allreduce_1048576_busbw" in done.out


@pytest.mark.parametrize(("flags", "nodes"), [([], ["gpu7"]), (["--node", "a,b", "--node", "c"], [*"abc"])])
def test_nodes_come_from_the_flag_or_else_the_files_name(sb, flags, nodes):
    table = LOG[LOG.index("#     size") :]
    done = import_(sb, sb.write("gpu7.log", table), *flags, "--output", "json", tool="rccl-tests").expect(0)
    assert (done.job["benchmark"], done.job["nodes"]) == ("rccl-bw", nodes)
    assert json.loads(done.out)["jobs"] == {"ok": 1}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_on_windows(sb, encoding):
    (sb.folder / "a.log").write_bytes(LOG.replace("\n", "\r\n").encode(encoding))
    assert import_(sb, "a.log").expect(0).summary["left"]["nccl-bw/allreduce_1024_time"] == 10.24


@pytest.mark.parametrize(("name", "flags"), [("sendrecv.log", []), ("a.log", ["--operation", "sendrecv"])])
def test_an_open_collective_is_named_by_the_file_or_the_flag(sb, name, flags):
    done = import_(sb, sb.write(name, LOG.replace("      0", "    N/A")), *flags).expect(0)
    assert "nccl-bw/sendrecv_1024_time" in done.summary["left"]


def test_all_mistakes_are_told_at_once_and_nothing_is_written(sb):
    sb.write("good.log", LOG)
    sb.write("notes.txt", "all is well\n")
    sb.write("open.log", LOG.replace("      0", "    N/A"))
    done = import_(sb, "good.log", "notes.txt", "open.log", "gone.log", "--node", "../up").expect(2)
    for complaint in (
        "notes.txt: holds no output of nccl-tests",
        "allreduce or sendrecv; say which with --operation",
        "gone.log: no such log",
        "'../up' is not a host name",
    ):
        assert complaint in done.err
    assert "did you mean 'nccl-tests'?" in import_(sb, "good.log", tool="nccl-test").expect(2).err
    assert not done.folder.exists()


def test_a_run_is_never_overwritten(sb):
    first = import_(sb, sb.write("a.log", LOG)).expect(0).results
    again = import_(sb, "a.log").expect(2)
    assert "holds a run" in again.err
    assert again.results == first


def test_a_suppliers_log_names_the_faulty_gpu(sb):
    log = sb.write("gpu7.log", BURN.replace("1: OK", "1: FAULTY"))
    done = import_(sb, log, "--output", "json", tool="gpu-burn").expect(1)
    assert done.summary["gpu7"]["gpu-burn/gpu_1_pass"] == 0
    assert [finding["part"] for finding in json.loads(done.out)["findings"]["gpu7"]] == ["GPU 1"]
    assert {result["notes"]["tool"] for result in done.results} == {"gpu-burn"}
