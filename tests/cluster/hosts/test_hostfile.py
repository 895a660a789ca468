import pytest

from kungfu.cluster.hosts import Host, read_hostfile

PLAIN = "# caf\u00e9\nnode1 slots=2\nnode2 slots=3\n"
EXPECTED = [Host("node1", 2), Host("node2", 3)]


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "hosts"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_hostfile(path)

    return read


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.rstrip(),
        PLAIN.replace("\n", "\r\n") + "\x1a",
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(" ", "\t"),
        PLAIN.replace(" ", "\u00a0"),
        *(PLAIN.encode(e) for e in ("utf-8-sig", "utf-16", "cp1252")),
        f"\ufeff{PLAIN}".encode("utf-16-be"),
        "\n  node1   slots = 2  # the fast one\n\n\tNODE2 SLOTS=3\n\n",
        "node1:2\nnode2 : 3\n",
        "node1\nnode2\nnode1\nnode2\nnode2\n",
        "node1 2\nnode2,3\n",
        "node1:2,node2:3\n",
        "node1 slots=2 max-slots=8\nnode2 max_slots=3\n",
        "node1 cpu=2\nnode2 slots='3'\n",
        "node1:2 binding=user:0,1\nnode2:3\n",
        "node1 node1 node2 node2 node2 \n",  # LSB_HOSTS
        "node1 2 node2 3\n",  # LSB_MCPU_HOSTS
        "node1 2 all.q@node1 UNDEFINED\nnode2 2 a.q@node2 0,0:0,1\nnode2 1 b.q <NULL>\n",
        "node1 np=2\nnode2 np=3\n",  # Torque
        "node[1-2]:2\nnode[2]\n",  # Slurm
        "node[1,2] slots=2\nnode2\n",
    ],
)
def test_spellings_of_the_same_hosts(read, content):
    assert read(content) == EXPECTED


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_other_encodings_are_refused_with_the_fix(read, encoding):
    with pytest.raises(ValueError, match=r"line 1 .* Save the file as UTF-8"):
        read(PLAIN.encode(encoding))


def test_the_digits_of_an_ipv6_address_are_no_count_of_slots(read):
    hosts = read("2001:470::a slots=4\n2001:470::b max_slots=3\n")
    assert hosts == [Host("2001:470::a", 4), Host("2001:470::b", 3)]


def test_ranges_keep_their_zeros(read):
    names = ["gpu08", "gpu09", "gpu10", "gpu7", "r1n1", "r2n1", "::1"]
    assert [host.name for host in read("gpu[08-10,7],r[1-2]n1,[::1]")] == names


def test_addresses_and_logins(read):
    assert read(
        "10.0.0.1 slots=4 public_addr=gate.example\n"
        "[::1]:2\n"
        "fd00::2 slots=2\n"
        "me@node3 port=2222\n"
        "node4:2 ifhn=node4-ib user=you\n"
    ) == [
        Host("10.0.0.1", 4, "gate.example"),
        Host("::1", 2),
        Host("fd00::2", 2),
        Host("node3", 1, user="me", ssh_port=2222),
        Host("node4-ib", 2, "node4", user="you"),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("node2 slots=x", "slots must be a whole number from 1 to 65535, not 'x'"),
        ("node2 slots=", "not ''"),
        ("node2 slots=0", "not '0'"),
        ("node2 slots=1.5", "not '1.5'"),
        ("node2 slots=1,000", "gives slots twice"),
        ("node2 slost=2", "unknown setting 'slost'"),
        ("node2:2 slots=3", "both 2 and 3 slots"),
        ("node2:1 slots=3", "both 1 and 3 slots"),
        ("node2 slots=4 max_slots=2", "more than max_slots=2"),
        ("10.0.0.2 node2", "unexpected 'node2'"),
        ("node2 slots 4", "unexpected 'slots'"),
        ("node2 2 node3", "unexpected 'node3'"),
        ("node[3-2]", "'3-2' is not a range"),
        ("node[1-999999999]", "over 65535 hosts"),
        ("a[1-999]b[1-999]", "over 65535 hosts"),
        ("slots=2", "not a host name"),
        ("4", "not an IPv4 address"),
    ],
)
def test_errors_cite_the_line(read, line, message):
    with pytest.raises(ValueError) as error:
        read(f"# hosts\r\n\r\nnode1\r\n{line}\r\n")
    assert f"hosts, line 4 ({line!r}): " in str(error.value)
    assert message in str(error.value)


def test_files_that_are_no_hostfile(read, tmp_path):
    with pytest.raises(ValueError, match="lists no hosts"):
        read("# nothing\n")
    with pytest.raises(ValueError, match="line 1"):
        read(bytes(range(1, 256)))
    with pytest.raises(ValueError, match="No such file"):
        read_hostfile(tmp_path / "missing")
    with pytest.raises(ValueError, match="line 100001"):
        read("node1\n" * 100_000 + "?")
    with pytest.raises(ValueError, match="too large"):
        read_hostfile("/dev/zero")
