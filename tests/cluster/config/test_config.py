"""KungFu's cluster JSON: reading, validating and writing."""

import codecs
import json

import pytest

from kungfu.cluster import ConfigurationError
from kungfu.cluster.config import MAX_CONFIG_BYTES, ClusterConfig, Endpoint

ORIGINAL = (
    '{"Runners":[{"IPv4":2130706433,"Port":38080}],"Workers":[{"IPv4":2130706433,"Port":10000}]}'
)
PRETTY = json.dumps(json.loads(ORIGINAL), indent=2)
A, B = "10.0.0.1", "10.0.0.2"


def cluster(*workers, hosts=(A, B)):
    runners = tuple(Endpoint(host, 38080) for host in hosts)
    return ClusterConfig(runners, tuple(Endpoint(*worker) for worker in workers))


@pytest.mark.parametrize(
    "data",
    [
        ORIGINAL.encode(),
        PRETTY.replace("\n", "\r\n").encode("utf-8-sig"),
        PRETTY.encode("utf-16"),
        codecs.BOM_UTF16_BE + PRETTY.encode("utf-16-be"),
        PRETTY.replace("  ", "\xa0\xa0").encode() + b"\n\n\x1a",
        ORIGINAL.lower().encode(),
        ORIGINAL.replace("2130706433", '"127.0.0.1"').replace("10000", '"10000"').encode(),
        ORIGINAL.replace("10000", "10000.0").encode(),
        ORIGINAL.replace('{"R', '{"Note":"caf\xe9","R').encode("latin-1"),
    ],
)
def test_a_config_is_read_as_people_save_it_and_written_as_kungfu_does(data):
    config = ClusterConfig.parse(data)
    assert config == cluster(("127.0.0.1", 10000), hosts=["127.0.0.1"])
    assert config.to_json() == ORIGINAL.encode() + b"\n"


def test_utf_16_without_a_byte_order_mark_is_refused_with_the_fix():
    with pytest.raises(ConfigurationError, match="Use UTF-8"):
        ClusterConfig.parse(PRETTY.encode("utf-16-le"))


def test_names_ipv6_and_null_survive_a_round_trip():
    config = cluster(("node1", 10000), ("fd00::2", 10000), hosts=["node1", "fd00::2"])
    assert ClusterConfig.parse(config.to_json()) == config
    assert ClusterConfig.parse(b'{"Runners":null,"Workers":null}') == ClusterConfig((), ())


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "is empty"),
        (PRETTY[:-3], "not JSON: .* at line 1[23]"),
        ("[]", "is a list, but must look like"),
        ("{}", 'has no "Runners"'),
        (ORIGINAL.replace("Workers", "Worker"), 'has no "Workers"'),
        (ORIGINAL[:-1] + ',"workers":[]}', 'gives "workers" twice'),
        ('{"Runners":{},"Workers":[]}', "Runners is an object, but must be a list"),
        ('{"Runners":[3],"Workers":[]}', r"Runners\[0\] is 3"),
        (ORIGINAL.replace(',"Port":10000', ""), r"Workers\[0\] needs a Port"),
        *[(ORIGINAL.replace("10000", bad), f"the Port {bad}") for bad in ("0", "65536", "true")],
        *[(ORIGINAL.replace("10000", bad), f"the Port {bad}") for bad in ("1.5", "NaN", "null")],
        *[
            (ORIGINAL.replace("2130706433", bad), "not a host's address")
            for bad in ("0", "-1", "4294967296", '"10.1"', '"-oProxyCommand=x"', "[]", "false")
        ],
        (ORIGINAL.replace("10000", "38080"), "127.0.0.1:38080 is listed 2 times"),
        (ORIGINAL.replace("2130706433", "2130706434", 1), "worker 127.0.0.1:10000 has no runner"),
        (ORIGINAL.replace("[", '[{"IPv4":2130706433,"Port":1},', 1), "127.0.0.1 has 2 runners"),
        pytest.param("[" * 100_000, "nests too deeply", id="deep"),
        pytest.param("9" * 5000, "too long a number", id="number"),
        pytest.param(" " * MAX_CONFIG_BYTES + ORIGINAL, "limit of 4 MiB", id="large"),
        pytest.param(json.dumps({"Runners": [0] * 9000}), "limit of 8192", id="many"),
    ],
)
def test_an_invalid_config_is_refused_with_the_reason(text, reason):
    with pytest.raises(ConfigurationError, match=reason):
        ClusterConfig.parse(text.encode())
