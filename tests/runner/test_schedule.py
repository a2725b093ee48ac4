from hypothesis import given
from hypothesis import strategies as st

from sb.runner.schedule import Schedule

NODES = "abcde"


@given(st.lists(st.sets(st.sampled_from(NODES), min_size=1).map(sorted), max_size=30), st.randoms())
def test_every_job_runs_alone_on_its_nodes_and_in_plan_order(groups, random):
    schedule, running, order = Schedule(groups), [], []
    for node in NODES:
        schedule.offer(node)
    while True:
        while (job := schedule.take()) is not None:
            assert not any(set(groups[job]) & set(groups[other]) for other in running)
            running.append(job)
            order.append(job)
        if not running:
            break
        for node in groups[running.pop(random.randrange(len(running)))]:
            schedule.offer(node)
    for node in NODES:
        assert [job for job in order if node in groups[job]] == [
            job for job, nodes in enumerate(groups) if node in nodes
        ]
