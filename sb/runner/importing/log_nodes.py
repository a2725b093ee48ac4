"""Decide on which nodes each imported run took place.

Runs that share a node count as repeats, whose median hides a bad one. So wherever that rests on a guess, the
user is told.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sb.benchmarks.harness.failures import precedence
from sb.benchmarks.tools.prefixes import shape
from sb.benchmarks.tools.tool import READERS, Reading
from sb.errors import UsageError
from sb.results.records import ReturnCode
from sb.text import counted, some

NODE_FROM = ("log", "file", "folder")

# What systems call a host that was never named. A cluster's own names have a number.
_UNNAMED = re.compile(r"\D+|(ubuntu|debian|rocky|centos|rhel|localhost).*", re.IGNORECASE)
_ADDRESS = re.compile(r"\d+([.-]\d+){3}")
# The words of a file's or folder's name that tell what it holds, and not where that is from.
_ABOUT_THE_TEST = (
    r"[nr]ccl|dcgm|diag|burn|nvbw|iperf|bandwidth|bw|lat|perf|tests?|bench(mark)?s?|loop(back)?|ib|mlx|roce|write"
    r"|read|send|recv|all|to|reduce|gather|scatter|broadcast|logs?|(std)?out(put)?s?|results?|reports?|runs?|try"
    r"|repeat|day|slurm|job|level|(?<=[-_])r|\d+gpus?"
    r"|bnxt_re|ionic|efa|hca|nic|rail|(rdma|roce|ib)(p\d+)+s\d+(f\d+)?|nvme(\d+n)?"
)
# Hosts are called gpu01 too, but no tool pads a device's number.
_GPU = re.compile(r"(?<![a-z])(?:gpu|cuda|card|dev(?:ice)?)[-_]?(0|[1-9]\d?)(?!\d)", re.IGNORECASE)
_OF_TWO_ENDS = ("perftest", "tcp-bw")
_BETWEEN_ENDS = re.compile(r"[-_]+(?:to[-_]+)?")


@dataclass
class Placed:
    path: Path
    reading: Reading
    nodes: list[str] = field(default_factory=list)
    is_sure: bool = False  # The user or the log itself names the nodes.
    gpu: int | None = None  # The one that it ran on, if a node's GPUs were measured in turn.

    @property
    def work(self) -> frozenset[tuple[str, str]]:
        """Return a key that is equal for runs that would be repeats of each other."""
        values = [*self.reading.metrics, *self.reading.of_gpus.values()]
        return frozenset((one.name, (one.notes or {}).get("adapter", "")) for one in values if not one.detail)


def place(runs: Sequence[Placed], given: Sequence[str], node_from: str | None) -> list[str]:
    """Give each run its nodes, and return what the user should know of that."""
    gpus = (
        {} if node_from == "file" else _gpus_in_names(runs, are_placed=bool(given) or node_from == "folder")
    )
    for run in runs:
        if run.reading.ranks < 2 and len(run.reading.of_gpus) < 2:
            run.gpu = gpus.get(run.path)
    if given:
        own = dict.fromkeys(tuple(run.reading.hosts) or run.reading.source[:2] for run in runs)
        for run in runs:
            run.nodes = list(dict.fromkeys(given))
        _separate_gpus(runs)
        several = len(own) > len(given)
        return [f"--node: puts the runs of {counted(len(own), 'host')} on {some(given)}"] * several
    labels = _labels(runs, node_from, gpus)
    for run in runs:
        reading = run.reading
        if reading.machines > 1 and all(map(_UNNAMED.fullmatch, reading.hosts)):
            where = f"{reading.machines} machines that are all named {some(reading.hosts)}"
            raise UsageError(f"{run.path}: it ran on {where}; import it alone, and name them with --node A,B")
        if node_from in ("file", "folder") and len(reading.hosts) < 2:
            run.nodes, run.is_sure = [_of_its_source(run, labels)], True
        else:
            run.nodes = reading.hosts or [_of_its_source(run, labels)]
            run.is_sure = bool(reading.source.host or (node_from and reading.hosts))
    remarks = [] if node_from else [*_separate_same_names(runs, labels), *_named_as_pairs(runs)]
    _separate_gpus(runs)
    return [*remarks, *_unnamed_tasks(runs), *_guessed_repeats(runs)]


def _separate_gpus(runs: Sequence[Placed]) -> None:
    """Give each run the GPU that its log names, if any node's logs name several."""
    named = [run for run in runs if run.gpu is None and run.reading.gpu is not None]
    if len({(*run.nodes, run.reading.gpu) for run in named}) > len({(*run.nodes,) for run in named}):
        for run in named:
            run.gpu = run.reading.gpu


def _of_its_source(run: Placed, labels: dict[Path, str]) -> str:
    host, task, _ = run.reading.source
    name = host or labels[run.path]
    return f"{name}.task-{re.sub(r'[^A-Za-z0-9]+', '', task)}" if task else name


def named_like(logs: Sequence[Path], others: Iterable[Path]) -> set[Path]:
    """Return the other files that stand where a node's log would."""
    names = {shape(log.name.removesuffix(".gz")) for log in logs}
    folders = {log.parent for log in logs}
    series = {(folder.parent, shape(folder.name)) for folder in folders}
    # Where the logs are named by words, any word may be a node's.
    words = defaultdict(set)
    for log in logs:
        if not _is_about_the_test(_stem(log)):
            words[log.parent, log.suffix].add(shape(log.name))
    return {
        file
        for file in others
        if shape(file.name.removesuffix(".gz")) in names
        or (file.parent not in folders and (file.parent.parent, shape(file.parent.name)) in series)
        or (len(words[file.parent, file.suffix]) > 1 and not _is_about_the_test(_stem(file)))
    }


def _stem(path: Path) -> str:
    """Return the name without its extension. `10.0.0.1` and `perftest.gpu01` have none."""
    name = Path(path.name.removesuffix(".gz"))
    if re.search(r"(?<![\d.])\d+(\.\d+){3}$", name.name):
        return name.name
    is_node = re.match(r"\.[A-Za-z-]{2,}\d", name.suffix) and _is_about_the_test(name.stem)
    return name.suffix[1:] if is_node else name.stem


def _gpus_in_names(runs: Sequence[Placed], *, are_placed: bool) -> dict[Path, int]:
    """Return the GPU of each file such as `node01/gpu0.log`, unless those may be the names of nodes."""
    gpus = {}
    for path in {run.path for run in runs}:
        if found := _GPU.search(_stem(path)):
            rest = _GPU.sub("", _stem(path)).strip("-_.")
            if not rest or _is_about_the_test(rest):
                gpus[path] = int(found[1])
    places = {(_own_folders(path), gpu) for path, gpu in gpus.items()}
    recur = len(places) > len(set(gpus.values()))
    are_gpus = 0 in gpus.values() or len(set(map(_numbered_folders, gpus))) > 1
    return gpus if are_gpus and (are_placed or recur) else {}


def _own_folders(path: Path) -> tuple[str, ...]:
    return tuple(name for name in Path(os.path.abspath(path)).parent.parts if not _is_about_the_test(name))


def _numbered_folders(path: Path) -> tuple[str, ...]:
    """Return those of its folders that are named as a cluster's hosts are."""
    return tuple(name for name in _own_folders(path) if not (_UNNAMED.fullmatch(name) or name.isdigit()))


def _labels(runs: Sequence[Placed], node_from: str | None, of_gpus: Collection[Path]) -> dict[Path, str]:
    """Return the node that each file's path suggests: `NODE.log`, or else `NODE/tool.log`."""
    whole = {run.path: Path(os.path.abspath(run.path)) for run in runs}
    stems = {path: _stem(path) for path in whole}
    adapters = {adapter for run in runs for _, adapter in run.work}
    if node_from in ("file", "folder"):
        return stems if node_from == "file" else {path: own.parent.name for path, own in whole.items()}
    folders_of = defaultdict(set)
    for path, stem in stems.items():
        folders_of[stem].add(whole[path].parent)
    common = len(Path(os.path.commonpath(list(whole.values()))).parts) if whole else 0
    labels = {}
    for path, stem in stems.items():
        folders = whole[path].parent.parts[common:][::-1]
        if len(whole) == 1 and re.fullmatch(r"[a-z][a-z0-9.-]*\d[a-z0-9.-]*", path.parent.name):
            folders = (path.parent.name,)
        # A name that recurs in several folders is a node's only if it is one of a numbered series.
        is_unique = len(folders_of[stem]) == 1 or (len(folders_of) > 1 and re.search(r"\d", stem))
        names = [stem, *folders] if is_unique and path not in of_gpus else [*folders, stem]
        nodes = (name for name in names if name not in adapters and not _is_about_the_test(name))
        labels[path] = next(nodes, names[0])
    return labels


def _is_about_the_test(name: str) -> bool:
    tools = "|".join(
        re.escape(tool).replace(r"\-", "[-_]?") for tool in sorted(READERS, key=len, reverse=True)
    )
    rest = re.sub(rf"{tools}|(?<![a-z])({_ABOUT_THE_TEST})+(?![a-z])", "", name, flags=re.IGNORECASE)
    is_date = re.match(r"20\d\d-?\d\d-?\d\d", name)
    return bool(rest != name or is_date) and not (
        re.search(r"[^\W\d_](?<!\d[TZKMG])", rest) or _ADDRESS.search(rest)
    )


def _separate_same_names(runs: Sequence[Placed], labels: dict[Path, str]) -> Iterator[str]:
    """Separate machines that share a host name by their line prefixes or files, and yield warnings."""
    by_host = defaultdict(list)
    for run in runs:
        if len(run.reading.hosts) == 1:
            by_host[run.nodes[0]].append(run)
    for host, own in by_host.items():
        names = [_of_its_source(run, labels) for run in own]
        has_prefixes = len({run.reading.source.host for run in own}) > 1
        is_one = len(set(names)) == 1 or all(host.lower() in name.lower() for name in names)
        are_several = not is_one and (
            has_prefixes or (_UNNAMED.fullmatch(host) and not any(map(_is_about_the_test, names)))
        )
        for run, name in zip(own, names, strict=True):
            run.nodes = [name] if are_several else run.nodes
            run.is_sure = run.is_sure or (is_one and not _UNNAMED.fullmatch(host))
        if are_several:
            yield (
                f"several logs call their host {host}, so they are treated as the nodes "
                f"{some(dict.fromkeys(names))}; if it is one node, give --node-from log"
            )


def _named_as_pairs(runs: Sequence[Placed]) -> Iterator[str]:
    """Give a network test both nodes of a file such as `gpu01_gpu02.log`, and yield a warning."""
    pairs = []
    for run in runs:
        is_open = run.reading.benchmark in _OF_TWO_ENDS and not (run.is_sure or run.reading.hosts)
        if is_open and (ends := next(filter(_are_two_hosts, _possible_ends(run.nodes[0])), None)):
            run.nodes = ends
            pairs.append(run)
    for run in pairs[:1]:
        yield (
            f"files such as {run.path.name} are treated as tests between two nodes, here {some(run.nodes)}; "
            "if each is one node's, give --node-from file"
        )


def _possible_ends(name: str) -> Iterator[list[str]]:
    """Yield the name's halves, and any two words in a row beside which it only describes the test."""
    yield from ([name[: one.start()], name[one.end() :]] for one in _BETWEEN_ENDS.finditer(name))
    words = [word for word in name.split("_") if word != "to"]
    for at in range(len(words) - 1):
        if _is_about_the_test("_".join(words[:at] + words[at + 2 :])):
            yield words[at : at + 2]


def _are_two_hosts(names: Sequence[str]) -> bool:
    one, other = names
    is_a_name = bool(re.search(r"[A-Za-z]|\d\.\d", one)) and not _is_about_the_test(one)
    return is_a_name and one != other and shape(one) == shape(other)


def _unnamed_tasks(runs: Sequence[Placed]) -> Iterator[str]:
    named = (run.nodes[0] for run in runs if run.reading.source.task and not run.reading.hosts)
    if tasks := dict.fromkeys(named):
        yield f"no host is named, so each task is a node: {some(tasks)}; if they are one, give --node"


def _guessed_repeats(runs: Sequence[Placed]) -> Iterator[str]:
    alike = defaultdict(list)
    for run in runs:
        if len(run.nodes) == 1 and run.work and not run.is_sure:
            alike[run.nodes[0], run.work, run.reading.ranks, run.gpu].append(run)
    for (node, *_), own in alike.items():
        apart = {_numbered_folders(run.path): str(run.path) for run in own if not run.reading.hosts}
        if len(apart) > 1:
            raise UsageError(
                f"{some(apart.values())}: these may be repeats on the node {node}, "
                "or each folder may be a node; give --node-from file or folder"
            )
    repeated = {node: own for (node, *_), own in alike.items() if len(own) > 1}
    for node, own in list(repeated.items())[:1]:
        files = dict.fromkeys(str(run.path) for run in own)
        fix = "give --node-from file or folder" if len(files) > 1 else "give each its own file"
        if own[0].reading.gpu is not None:
            fix += "; if from several GPUs, name the files as in NODE/gpu0.log"
        others = f", and likewise on {counted(len(repeated) - 1, 'more node')}" if len(repeated) > 1 else ""
        yield (
            f"{len(own)} runs in {some(files)} are treated as repeats on the node {node}{others}; "
            f"if they are from several nodes, {fix}"
        )


def with_ends_joined(runs: Sequence[Placed]) -> list[Placed]:
    """Join the server's and the client's log of one test into one run, and keep the worse result."""
    joined: list[Placed] = []
    waiting: dict[tuple[Path, tuple[str, ...]], Placed] = {}
    for run in runs:
        ends = run.reading.ends
        twin = waiting.pop((run.path, ends[::-1]), None) if ends else None
        if twin is None:
            joined.append(run)
            waiting |= {(run.path, ends): run} if ends else {}
            continue
        twin.nodes = list(dict.fromkeys([*twin.nodes, *run.nodes]))
        twin.reading = min(twin.reading, run.reading, key=_goodness)
    return joined


def _goodness(reading: Reading) -> tuple[int, float]:
    """Return a sort key, worst first. A server that prints no table does not count as a failure."""
    error = reading.error
    if error and not reading.metrics:
        is_silent = error.code == ReturnCode.OUTPUT_NOT_PARSED
        return (2 if is_silent else -1), precedence("failed", error.cause)
    headlines = (
        one.value if one.better == "higher" else -one.value for one in reading.metrics if not one.detail
    )
    return int(not error), next(headlines, 0)
