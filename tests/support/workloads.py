"""Run folders of a model's training, with fingerprints, tunings and cases."""

import json

from tests.support.simulated import attempt

MODEL = "pytorch-bert-base"


def nodes(count):
    return [f"n{number}" for number in range(count)]


class Recorded:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True)
        self.add("results-summary.jsonl")

    def add(self, name, *lines):
        with (self.folder / name).open("a") as out:
            out.writelines(json.dumps(line) + "\n" for line in lines)

    def job(self, entry, members, **changes):
        job = attempt(entry, members, **changes)
        self.add("jobs.jsonl", job)
        return job

    def value(self, job, node, metric, value, better=None, rank=None, **more):
        origin = {key: job[key] for key in ("job", "attempt", "benchmark")}
        line = {"node": node, "metric": metric, "rank": rank, "value": value, "unit": "", "better": better}
        self.add("results.jsonl", {**origin, **line, **more})

    def train(self, node, rate=400.0, batch=32, fingerprint="aaa", **changes):
        job = self.job(MODEL, [node], **changes)
        recipe = {"fingerprint": fingerprint, "tuned": {"batch_size": batch}} if fingerprint else {}
        self.value(job, node, "bf16_train_throughput", rate, "higher", **recipe)
        self.value(job, node, "bf16_train_step_time", 1000 * batch / rate, "lower", **recipe)
        return job

    def case(self, job, node, row, column, state="ran", why="", rank=0):
        notes = {"row": row, "column": column, "state": state, **({"why": why} if why else {})}
        name = f"{row}_{column.replace(' ', '_')}_support"
        self.value(job, node, name, float(state == "ran"), rank=rank, detail=True, notes=notes)

    def plan(self, entry, members, **parameters):
        jobs = [{**attempt(entry, [node]), "parameters": parameters} for node in members]
        (self.folder / "plan.json").write_text(json.dumps({"jobs": jobs}))


def trained(folder, count=4, odd=None, **usual):
    """The first node is `odd`."""
    run = Recorded(folder)
    for index, node in enumerate(nodes(count)):
        run.train(node, **(usual | (odd or {}) if index == 0 else usual))
    return run
