import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sb import UsageError
from sb.plan.ansible.variables import host_from, wanted_variables
from sb.plan.hosts import Host, Login, expand
from sb.plan.inventory import find_hosts
from sb.plan.selection import limited
from tests.support.cli import command_lines, wait_for

INI = """\
[rack1]
gpu[01:03]
[rack2]
gpu10 ansible_host=127.0.0.9 ansible_port=2222 ansible_user=other
[gpus:children]
rack1
rack2
[all:vars]
ansible_user=ops
ansible_password='top secret'
ansible_ssh_common_args='-o ProxyCommand="ssh -W %h:%p jump"'
"""


@pytest.fixture
def read(tmp_path):
    def read(text, name="hosts.ini", **options):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return find_hosts(tmp_path / name, **options)

    return read


def names(hosts):
    return [host.name for host in hosts]


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(INI.encode(), marks=pytest.mark.slow),
        f"```ini\n{INI}```".replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["plain", "pasted"],
)
def test_ini_gives_ranges_groups_and_variables(read, saved):
    hosts = read(saved, login=Login(user="flag", key="/key"))
    assert names(hosts) == ["gpu01", "gpu02", "gpu03", "gpu10"]
    last = hosts[-1]
    assert (last.address, last.port, last.user, last.key) == ("127.0.0.9", 2222, "other", "/key")
    assert (hosts[0].user, last.password, set(last.groups)) == ("ops", "top secret", {"rack2", "gpus"})
    assert last.ssh_args == ("-o", "ProxyCommand=ssh -W %h:%p jump")
    assert "top secret" not in repr(last) + str(last.for_saving())


@pytest.mark.parametrize("name", [pytest.param("hosts.yml", marks=pytest.mark.slow), "hosts"])
def test_yaml_with_templates(read, name):
    text = """
        shared: &local {ansible_connection: local, ansible_user: null}
        all:
          hosts: {"n[1:2]": null, here: *local}
          vars: {base: 2200, ansible_host: "{{ inventory_hostname }}.test", ansible_port: "{{ base + 1 }}"}
    """
    found = [(host.address, host.port, host.local) for host in read(text, name)]
    assert found == [("here.test", 2201, True), ("n1.test", 2201, False), ("n2.test", 2201, False)]


@pytest.mark.parametrize("is_in_ansible_cfg", [False, True])
def test_group_vars_and_vault_values_count(read, tmp_path, monkeypatch, is_in_ansible_cfg):
    (tmp_path / "vault-key").write_text("open sesame")
    monkeypatch.setenv("ANSIBLE_VAULT_PASSWORD_FILE", str(tmp_path / "vault-key"))
    vault = [
        Path(sys.executable).with_name("ansible-vault"),
        "encrypt_string",
        "-n",
        "ansible_password",
        "hunter22",
    ]
    (tmp_path / "group_vars").mkdir()
    (tmp_path / "group_vars/all.yml").write_bytes(
        subprocess.run(vault, input=b"", capture_output=True).stdout
    )
    if is_in_ansible_cfg:
        monkeypatch.delenv("ANSIBLE_VAULT_PASSWORD_FILE")
        monkeypatch.chdir(tmp_path)
        (tmp_path / "ansible.cfg").write_text("[defaults]\nvault_password_file = vault-key\n")
    assert [(host.name, host.password) for host in read("a\r\nb\r\n")] == [
        ("a", "hunter22"),
        ("b", "hunter22"),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "n1\nn2\nn10\n",
        "\ufeff# delivery 3\r\n\r\nn10 \r\n n2 # spare\r\nn1",
        "n1 slots=8\nn2 slots=8 max_slots=16\nn10\tslots=8",
        "n1\nn1\nn2\nn2\nn10\n",
        "n[1-2,10]\n",
        "```\nn1\n\x1b[1;32mn2\x1b[0m\nn10\n```\n",
        "n1, n2,\nn10\n",
        "n1:8\nn2:8\nn10:96\n",
        '"n1",\n"n2", n10\n',
    ],
)
def test_lists_of_names_and_hostfiles(read, text):
    assert read(text, "hostfile") == [Host("n1"), Host("n2"), Host("n10")]


def test_a_host_list_takes_ranges_users_and_ports():
    hosts = find_hosts(listed=",gpu[08-10],r[a:b]n[1,3], me@far:2222,localhost,::1,")
    assert names(hosts) == [
        "::1",
        "far",
        "gpu08",
        "gpu09",
        "gpu10",
        "localhost",
        "ran1",
        "ran3",
        "rbn1",
        "rbn3",
    ]
    assert (hosts[1].user, hosts[1].port) == ("me", 2222)
    assert [host.name for host in hosts if host.local] == ["localhost"]


@given(st.integers(0, 300), st.integers(0, 50), st.integers(1, 4))
def test_a_range_keeps_its_padding(start, more, width):
    expected = [f"n{number:0{width}}" for number in range(start, start + more + 1)]
    assert expand(f"n[{expected[0][1:]}-{expected[-1][1:]}]", "test") == expected


@pytest.mark.parametrize(
    ("listed", "complaint"),
    [
        ("-oProxyCommand=x", "not a host name"),
        ("me:secret@n1", "--host-password"),
        ("../up", "not a host name"),
        ("n[1-", "not a host name"),
        ("n[9-1]", "runs backwards"),
        ("n[a-Z]", "not a range"),
        ("n[1..4]", "not a range"),
        ("n[1-9999999999]", "more than 100,000"),
        ("n[1-999]m[1-999]", "more than 100,000"),
        ("n:99999", "not a port"),
        ("n:22,n:23", "different users or ports"),
        (",", "names no hosts"),
    ],
)
def test_a_bad_host_list(listed, complaint):
    with pytest.raises(UsageError, match=complaint):
        find_hosts(listed=listed)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[all]\n#n1\n", "names no hosts"),
        ("Nodes of rack one\nn1\n", r"hosts\.ini:1: .* is not one host"),
        ("hostname\nn1\n", "column heading"),
        ("IP_address\n127.0.0.9\n", "column heading"),
        ("n1,rack1\nn2,rack1\n", r"hosts\.ini:1: this looks like a table"),
        ("n1 ; spare\n", "start notes with #"),
        ("gpu01,02\n", r"'02' is not a host name; .* gpu\[01,02\]"),
        ("all:\n  hosts:\n    n1:\n  n2:\n", "would skip 'n2' in the group all; indent it"),
        ("all: {children: {rack: {host: {n1: }}}}", "would skip 'host' in the group rack"),
        ("[all]\nn1 ansible_password=hunter22 oops\n", "quote values that hold spaces"),
        pytest.param(
            "[all]\nn1 ansible_password=my hunter22\n", "Ansible cannot read", marks=pytest.mark.slow
        ),
        ("[all]\nn1\n[all:vars]\nansible_become=true # yes\n", "ansible_become is followed by a comment"),
        ("[all]\nn[01-04]\n", r"hosts\.ini:2: .* write the range as \[01:04\]"),
        ("[all]\nn1\nansible_password=hunter22\n", r"under \[group:vars\]"),
        ("[all]\nn[1:999999999]\n", "more than 100,000"),
        pytest.param("[all]\nn1 ansible_host='{{ nowhere }}'\n", "nowhere", marks=pytest.mark.slow),
        ("all:\n  hosts:\n   n1:\n  - ansible_password: hunter22\n", r"hosts\.ini:4: Ansible cannot read"),
        ("all:\n  hosts:\n\tn1:\n", r"hosts\.ini:3: Ansible cannot read"),
    ],
)
def test_a_bad_inventory_is_named_and_its_password_is_not(read, text, complaint):
    with pytest.raises(UsageError, match=complaint) as caught:
        read(text)
    assert "hunter22" not in str(caught.value)


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"ansible_port": "ssh"}, "n1: ansible_port: 'ssh' is not a port"),
        ({"ansible_connection": "winrm"}, "only ssh or local"),
        ({"ansible_become": "ture"}, "ansible_become is 'ture'; give true or false"),
        ({"ANSIBLE_USER": "ops"}, "would ignore ANSIBLE_USER; write it as ansible_user"),
        ({"ansible-port": 2222}, "would ignore ansible-port; write it as ansible_port"),
    ],
)
def test_a_variable_that_would_be_misread(variables, complaint):
    with pytest.raises(UsageError, match=complaint):
        host_from("n1", wanted_variables(variables, "hosts: n1"), [], Path("hosts"))


FLEET = [Host(f"gpu{n}", groups=("odd" if n % 2 else "even",)) for n in range(1, 7)]


@pytest.mark.parametrize(
    ("limit", "expected"),
    [
        ("gpu2,gpu5", [2, 5]),
        ("odd", [1, 3, 5]),
        ("gpu[2-4]", [2, 3, 4]),
        ("!gpu1", [2, 3, 4, 5, 6]),
        ("odd:!gpu3", [1, 5]),
        ("gpu[1:4],&even", [2, 4]),
        ("gp*6", [6]),
        ("~gpu(1|2)$", [1, 2]),
        ("even[0:1]", [2, 4]),
        ("all[4:]", [5, 6]),
    ],
)
def test_limit(limit, expected):
    assert names(limited(FLEET, limit)) == [f"gpu{n}" for n in expected]


@pytest.mark.parametrize(
    ("limit", "complaint"), [("gpu1,evn", "did you mean 'even'"), ("!all", "no hosts"), ("", "no hosts")]
)
def test_a_limit_that_misses_is_an_error(limit, complaint):
    with pytest.raises(UsageError, match=complaint):
        limited(FLEET, limit)


def test_ansible_is_found_without_an_active_environment(read, monkeypatch):
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    assert names(read("[all]\nn1\n")) == ["n1"]


def test_a_hostfile_can_give_a_port(read):
    assert [host.port for host in read("a:2222\nb slots=8 port=2200\nc:22\n")] == [2222, 2200, 22]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_ending_sb_while_ansible_reads_leaves_neither_process_nor_files(sb, number):
    script = sb.folder / "hosts.sh"
    script.write_text('#!/bin/sh\necho "$ANSIBLE_HOME" >home\nwhile echo; do sleep 0.1; done\n')
    script.chmod(0o755)
    process, home = sb.start("run", "-f", str(script), "--dry-run"), sb.folder / "home"
    wait_for(lambda: home.exists() and home.read_text(), "the script to start")
    scratch = Path(home.read_text().strip())
    assert scratch.name.startswith("sb-inventory-")
    process.send_signal(number)
    sb.finish(process).expect(130)
    assert not scratch.exists()
    wait_for(lambda: str(script) not in str(command_lines()), "Ansible to end")
