"""Small fleets and rule files, and the `sb result` commands run in this process."""

import json

import yaml
from typer.main import get_command

from sb.cli.result import app

SLOW = {
    "function": "variance",
    "criteria": "lambda x:x<-0.05",
    "categories": "Mem",
    "metrics": "mem-bw/h2d_bw",
}


def data_file(folder, **nodes):
    path = folder / "results-summary.jsonl"
    path.write_text("".join(json.dumps({**row, "node": node}) + "\n" for node, row in nodes.items()))
    return path


def rule_file(path, **rules):
    path.write_text(yaml.safe_dump({"superbench": {"rules": rules}}, sort_keys=False))
    return path


def json_file(path, data):
    path.write_text(json.dumps(data))
    return path


def ranks(metric, *values):
    return {f"{metric}:{rank}": value for rank, value in enumerate(values)}


def result(*words):
    get_command(app).main(list(map(str, words)), standalone_mode=False)
