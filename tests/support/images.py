"""What must hold of a cpu image that was really built."""

import json

from sb.benchmarks.native.build import source_hash

_PYTHON = """
import importlib.util, os, mpi4py, numpy, torch, transformers
assert torch.__version__.split("+")[0] == "2.13.0", torch.__version__
assert torch.ones(2).sum() == 2
assert os.path.exists(torch.__cached__), "each run would compile torch anew"
assert not importlib.util.find_spec("sb")
"""
_ALLREDUCE = "from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 2"


def inside(client, tag, program, *arguments):
    """A program's output, with the image's own PATH. It must exit with 0."""
    container = client.containers.run(
        tag, list(arguments), entrypoint=[program], network_mode="none", detach=True
    )
    try:
        status = container.wait(timeout=120)["StatusCode"]
        output = container.logs().decode(errors="replace")
    finally:
        container.remove(force=True)
    assert status == 0, f"{program} {arguments}: exit {status}\n{output}"
    return output


def check_cpu_image(client, tag, secret):
    """`secret` was part of a build argument's value."""
    image = client.images.get(tag)
    assert image.labels["sb.kind"] == "cpu"
    assert not image.attrs["Config"].get("ExposedPorts")
    assert not image.attrs["Config"].get("Entrypoint")
    assert secret not in json.dumps([image.attrs, image.history()])

    def shell(script, *arguments):
        return inside(client, tag, "bash", "-ec", script, "bash", *arguments)

    # Where pip, apt and the build itself could have noted a setting.
    places = "/etc /root /tmp /var /opt/sb /opt/venv/{bin,*.cfg} /opt/venv/lib/*/site-packages/*.dist-info"
    assert shell(f'grep -rlF -- "$1" {places} || [ $? = 1 ]', secret) == ""
    assert shell("find / -xdev -name 'torch-*.whl'; type -P sshd cc gcc g++ cmake || true") == ""

    inside(client, tag, "python3", "-c", _PYTHON)
    mpirun = "mpirun --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,vader"
    shell(f'{mpirun} -n 2 python3 -c "$1"', _ALLREDUCE)
    assert json.loads(inside(client, tag, "sb-cpu")) == {"source": source_hash()}
    tools = shell(
        "fio --enghelp; numactl --show || true; ib_write_bw --version || true;"
        "ls /etc/libibverbs.d; ldd $(type -P hpcc)"
    )
    for expected in ("libaio", "physcpubind", "Version:", "mlx5.driver", "libopenblas"):
        assert expected in tools
