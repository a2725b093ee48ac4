"""Read the checks and the criteria of one invocation: from the files that it names, or from their copies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path

from sb.accept.leaf_switches import Leaves, read_leaves
from sb.accept.measurable import measurable_by
from sb.accept.suite import Check, checks_of, placed, shipped_suite
from sb.errors import collecting
from sb.health.rules import load_rules
from sb.node.topology import Topology
from sb.plan.config import load_config
from sb.runner.session import Run
from sb.verdict.contract.file import refuse_unmeasurable
from sb.verdict.load.record import Terms
from sb.verdict.settings.criteria import Criteria, Place, stored_criteria
from sb.verdict.stored import CriteriaFlags, criteria_for


@dataclass(frozen=True)
class Preparation:
    """This is what is known before the nodes are inspected."""

    checks: list[Check]
    criteria: Criteria
    leaves: Leaves | None  # None where the stored ones stay

    def for_nodes(self, nodes: list[str], topologies: Mapping[str, Topology]) -> Criteria:
        leaves, places = self.leaves, {}
        leaf_of = leaves.of(topologies) if leaves else {}
        for node in nodes:
            place, topology = self.criteria.place_of(node), topologies.get(node)
            if topology and leaves:
                place = Place((), leaf_of.get(node), leaves.switches(topology))
            places[node] = placed(place, topology) if topology else Place()
        return replace(
            self.criteria, places=places, leaves_from=leaves.source if leaves else self.criteria.leaves_from
        )


def prepare(run: Run, terms: Terms, given: Terms) -> Preparation:
    """Read the checks and criteria. `given` has this command line's options; earlier files may be gone."""
    shipped, stored = load_config(shipped_suite()), stored_criteria(run.folder.path) if run.resumed else None

    def named(term: str) -> str | None:
        name: str | None = getattr(terms, term)
        is_gone = (
            stored
            and name
            and not getattr(given, term)
            and Path(name).is_absolute()
            and not Path(name).exists()
        )
        return None if is_gone else name

    # The earlier runs stay as they were copied, though their folder may have gained this very acceptance.
    history = given.history if stored else terms.history
    paths = (
        Path(name) if name else None
        for name in (history, named("thresholds"), named("waivers"), named("contract"))
    )
    rules_file, topology = named("rules"), named("topology")
    with collecting() as attempt:
        checks = attempt(lambda: checks_of(run.plan.config, shipped))
        criteria = attempt(
            lambda: criteria_for(run.folder.path, CriteriaFlags(named("limits"), *paths), stored)
        )
        leaves = (
            attempt(lambda: read_leaves(topology, run.plan.hosts)) if topology == terms.topology else None
        )
        if stored and stored.rules and not (rules_file or given.machine_type):
            rules = stored.rules
        else:
            rules = attempt(lambda: load_rules(Path(rules_file) if rules_file else None, terms.machine_type))
    burns = criteria.burn_in(terms.burn_in)
    metrics = {one.name: list(measurable_by(one)) for one in checks if burns or one.stage != "burn-in"}
    measurable = tuple(metric for own in metrics.values() for metric in own)
    if criteria.contract:
        refuse_unmeasurable(criteria.contract, measurable, terms.contract or "the stored contract")
        floors = criteria.contract.floors
        with_floors = {
            name for name, own in metrics.items() if any(one.may_be_for(m) for one in floors for m in own)
        }
        checks = [replace(check, required=True) if check.name in with_floors else check for check in checks]
    turned_off = (one for one in checks_of(shipped, shipped) if one.entry.key in run.plan.config.disabled)
    criteria = replace(
        criteria,
        day=date.today().isoformat(),
        checks=tuple(check.requirement for check in checks),
        turned_off=tuple(check.requirement for check in turned_off),
        measurable=measurable,
        rules=rules,
    )
    return Preparation(checks, criteria, leaves)
