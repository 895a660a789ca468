import pytest

from kungfu.cluster.hosts import Host, parse_hosts


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("node1", [Host("node1", 1)]),
        ("10.0.0.1:4,10.0.0.2:2", [Host("10.0.0.1", 4), Host("10.0.0.2", 2)]),
        ("10.0.0.1:4:gate.example", [Host("10.0.0.1", 4, "gate.example")]),
        (" a:2 , b: 3,\n", [Host("a", 2), Host("b", 3)]),
        ("a:2 b:2", [Host("a", 2), Host("b", 2)]),
        ("a:2,b,A:3", [Host("a", 5), Host("b", 1)]),
        ("[::1]:2,[0:0::1]", [Host("::1", 3)]),
        ("::1", [Host("::1", 1)]),
        ("[fd00::2]:2:[2001:db8::2]", [Host("fd00::2", 2, "2001:db8::2")]),
        ("[fe80::1%eth0]:2", [Host("fe80::1%eth0", 2)]),
        ("ubuntu@gpu_1:8", [Host("gpu_1", 8, user="ubuntu")]),
    ],
)
def test_host_lists(text, hosts):
    assert parse_hosts(text) == hosts


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" , ", "is empty"),
        ("a:x", "slots must be a whole number from 1 to 65535, not 'x'"),
        ("a:0", "not '0'"),
        ("a:-1", "not '-1'"),
        ("a:", "not ''"),
        ("a:" + "9" * 5000, "slots must be"),
        (":2", "'' is not a host name"),
        ("a:1:b:c", "host[:slots[:public]]"),
        ("::1:2", "Write [::1]:2 or [::1:2]"),
        ("[::1:2", "in brackets"),
        ("10.1:2", "not an IPv4 address"),
        ("010.0.0.1", "not an IPv4 address"),
        ("10.0.0.256", "not an IPv4 address"),
        ("-oProxyCommand=x", "not a host name"),
        ("a:1:-oProxyCommand=x", "not a host name"),
        ("-oX@a", "not a user name"),
        ("a;b", "not a host name"),
        ("a:1:b,a:1:c", "with the public address b and with c"),
    ],
)
def test_bad_host_lists(text, message):
    with pytest.raises(ValueError) as error:
        parse_hosts(text)
    assert message in str(error.value)
    assert len(str(error.value)) < 400
