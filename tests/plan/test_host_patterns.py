"""Ranges and --limit, against what the generated text was made to mean."""

import sys
from contextlib import suppress
from itertools import product
from subprocess import PIPE, Popen

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sb import UsageError
from sb.plan.hosts import Host, expand, is_host_name
from sb.plan.inventory import find_hosts
from sb.plan.selection import limited

FLEET = [Host(f"gpu{n}", groups=(("even", "odd")[n % 2], f"rack{n // 4}")) for n in range(12)]
TERMS = {
    "all": set(range(12)),
    "odd": set(range(1, 12, 2)),
    "rack1": {4, 5, 6, 7},
    "rack[0,2]": {0, 1, 2, 3, 8, 9, 10, 11},
    "gpu3": {3},
    "gpu[2-5]": {2, 3, 4, 5},
    "gpu[7:9]": {7, 8, 9},
    "gpu1*": {1, 10, 11},
    "gpu?": set(range(10)),
    "even[1:2]": {2, 4},
    "odd[4:]": {9, 11},
}
PIECES = [*"[]:-,;@!&~*?.()\\ 019az²٣", "gpu", "odd", "all", "[1:3]", "[01-03]", "::1", "9" * 5000]
anything = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@st.composite
def spans(draw, mark):
    """A range as text, and what it stands for."""
    first, more, step = draw(st.integers(0, 20)), draw(st.integers(0, 3)), draw(st.integers(1, 2))
    spell = draw(st.sampled_from([str, "{:02}".format, "{:04}".format, lambda n: chr(ord("a") + n)]))
    text = f"{spell(first)}{mark}{spell(first + more)}{':2' * (step == 2)}"
    return text, [spell(n) for n in range(first, first + more + 1, step)]


@pytest.fixture(scope="module")
def expanded_by_ansible():
    """In another process: importing Ansible replaces `sys.intern`, after which torch's compiler does not load."""
    program = (
        "import sys; from ansible.plugins.inventory import expand_hostname_range as expand\n"
        "for line in sys.stdin: print(*expand(line.strip()), flush=True)"
    )
    with Popen([sys.executable, "-c", program], stdin=PIPE, stdout=PIPE, text=True) as ansible:

        def ask(pattern):
            print(pattern, file=ansible.stdin, flush=True)
            return ansible.stdout.readline().split()

        yield ask


@given(st.lists(spans(":"), min_size=1, max_size=3))
def test_ranges_mean_what_they_do_to_ansible(expanded_by_ansible, ranges):
    pattern = "".join(f"n[{text}]" for text, _ in ranges) + ".test"
    assert expand(pattern, "test") == expanded_by_ansible(pattern)


@given(st.lists(st.lists(spans("-"), min_size=1, max_size=2), min_size=1, max_size=2), st.sampled_from(",; "))
def test_a_list_of_slurms_ranges_gives_each_host_once(brackets, separator):
    pattern = "".join(f"n[{','.join(text for text, _ in ranges)}]" for ranges in brackets)
    choices = [[f"n{name}" for _, names in ranges for name in names] for ranges in brackets]
    hosts = find_hosts(listed=separator.join([f"me@{pattern}:2222"] * 2))
    assert sorted(host.name for host in hosts) == sorted(set(map("".join, product(*choices))))
    assert {(host.user, host.port) for host in hosts} == {("me", 2222)}


@given(
    st.lists(
        st.tuples(st.sampled_from(["", "!", "&"]), st.sampled_from(list(TERMS))), min_size=1, max_size=4
    ),
    st.sampled_from([",", ":", ", "]),
)
def test_a_limit_unites_then_intersects_and_excludes_in_any_order(terms, separator):
    def meant(wanted):
        return [TERMS[term] for mark, term in terms if mark == wanted]

    expected = set().union(*meant("") or [TERMS["all"]]).intersection(*meant("&")).difference(*meant("!"))
    chosen = []
    with suppress(UsageError):
        chosen = limited(FLEET, separator.join(mark + term for mark, term in terms))
    assert chosen == [FLEET[n] for n in sorted(expected)]


@given(anything)
@example("@~nobody-at-all/hosts")
def test_any_text_is_refused_or_gives_hosts_that_are_safe_to_name(text):
    with suppress(UsageError):
        for host in find_hosts(listed=text):
            assert is_host_name(host.name)
            assert not host.name.startswith(("-", "."))
    with suppress(UsageError):
        assert set(limited(FLEET, text)) <= set(FLEET)
