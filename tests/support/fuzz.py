"""`make fuzz`: feeds each parser. A parser may raise only its own kind of error.

Atheris follows coverage, but cannot beside GCC's sanitizers. Under those, `--blind` mutates seeds.
"""

import argparse
import contextlib
import hmac
import random
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

with (
    __import__("atheris").instrument_imports(include=["kungfu"])
    if __name__ == "__main__" and "--blind" not in sys.argv
    else contextlib.nullcontext()
):
    from kungfu.cluster import ConfigurationError
    from kungfu.cluster.config import ClusterConfig
    from kungfu.cluster.hosts import parse_hostfile, parse_hosts
    from kungfu.transport import HandshakeError
    from kungfu.transport.protocol import Handshake, check_membership
    from support import (
        fuzz_engines,
        fuzz_formats,
        fuzz_launcher,
        fuzz_mailbox,
        fuzz_peers,
        fuzz_records,
        fuzz_stores,
    )


def feed_handshake(data):
    """Once as it is, and once as the body of a record with a valid HMAC."""
    step, body = 1 + (data[0] if data else 0) % 4, data[1:4000]
    prelude = struct.pack("!6sHBH", b"KungFu", 4, step, 32 + len(body))
    signed = prelude + hmac.digest(b"secret", prelude + body, "sha256") + body
    for is_signed, rest in enumerate([data[1:], signed]):
        reader, fields = Handshake(b"secret"), None
        reader.step = step
        try:
            while rest and fields is None:
                count = reader.missing()
                assert count > 0
                fields, rest = reader.feed(rest[:count]), rest[count:]
            assert fields is None or is_signed
            if fields is not None and step == 1:
                check_membership(fields, "job", 0)
        except HandshakeError as error:
            assert str(error).isprintable()


def feed_hostfile(data):
    for parse in (lambda: parse_hostfile(data, "hosts"), lambda: parse_hosts(data.decode())):
        try:
            hosts = parse()
        except UnicodeDecodeError:
            continue
        except ValueError as error:
            assert str(error).isprintable() and len(str(error)) < 1000, error
            assert "line " in str(error) or "host" in str(error) or "listed" in str(error), error
            continue
        assert len({host.name for host in hosts}) == len(hosts)
        for host in hosts:
            assert host.slots >= 1 and 1 <= (host.ssh_port or 22) <= 65535
            # These go on ssh's command line.
            for word in filter(None, [host.name, host.public_address, host.user]):
                assert word.isascii() and word.isprintable() and word.split() == [word], word
                assert not word.startswith("-"), word


def feed_config(data):
    try:
        config = ClusterConfig.parse(data)
    except ConfigurationError as error:
        assert str(error).isprintable() and len(str(error)) < 1000, error
    else:
        assert ClusterConfig.parse(config.to_json()) == config


_IDENTITY = {"nonce": b"1", "address": "a:1", "incarnation": b"i", "age": 0.0}
_HELLO = Handshake(b"").write(job="job", version=0, kind=0, lane=None, link=None, **_IDENTITY)
TARGETS = {
    "handshake": (
        feed_handshake,
        [b"\x00" + _HELLO, b"\x00" + _HELLO[43:], b"\x01" + Handshake(b"").refuse("no")],
    ),
    "hostfile": (
        feed_hostfile,
        [
            b"# hosts\r\nnode1 slots=4 max-slots=8 user=a port=22\nb:2 ifhn=c binding=user:1,2\n",
            b"n[08-10,7]x[1-2]:2\na 2 b 1\na a b\nc 4 all.q@c UNDEFINED",
            b"me@[fe80::1%eth0]:2:10.0.0.1, node3, ::1",
            "10.0.0.2 2 public_addr='c'\n".encode("utf-16"),
        ],
    ),
    "config": (
        feed_config,
        [
            b'{"Runners": [{"IPv4": 2130706433, "Port": 38080}, {"host": "[::1]", "port": "1"}],'
            b' "Workers": [{"IPv4": "127.0.0.1", "Port": 1e4}], "more": null}'
        ],
    ),
    **fuzz_formats.TARGETS,
    **fuzz_engines.TARGETS,
    **fuzz_launcher.TARGETS,
    **fuzz_mailbox.TARGETS,
    **fuzz_peers.TARGETS,
    **fuzz_records.TARGETS,
    **fuzz_stores.TARGETS,
}


def mutations(seeds, choose):
    """Endless inputs, each a seed with a few changes."""
    while True:
        data = bytearray(choose.choice(seeds))
        for _ in range(choose.randint(1, 3)):
            start = choose.choice([len(data), choose.randrange(len(data) + 1)])
            length = choose.choice([1, 4, 4, 10])
            data[start : start + choose.choice([0, 1, length])] = choose.randbytes(length)
        yield bytes(data)


def _fuzz_blindly(name, seconds):
    (function, seeds), deadline = TARGETS[name], time.monotonic() + seconds
    for count, data in enumerate(mutations(seeds, random.Random())):
        # First, since a crash leaves no other trace of its input.
        Path("build", f"last-{name}").write_bytes(data)
        function(data)
        if time.monotonic() > deadline:
            return print(f"{name}: {count + 1} inputs")


def _fuzz(name, seconds):
    import atheris

    function, seeds = TARGETS[name]
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        limits = [f"-max_total_time={seconds}", "-timeout=30", "-artifact_prefix=build/"]
        atheris.Setup([name, corpus, "-verbosity=0", "-print_final_stats=1", *limits], function)
        atheris.Fuzz()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--blind", action="store_true")
    options = parser.parse_args()
    Path("build").mkdir(exist_ok=True)
    if options.blind:
        for name in [options.target] if options.target else TARGETS:
            _fuzz_blindly(name, options.seconds)
        sys.exit()
    if options.target:
        _fuzz(options.target, options.seconds)
    # Atheris ends the process, so each target has its own.
    again = [sys.executable, "-m", "support.fuzz", f"--seconds={options.seconds}"]
    sys.exit(max(subprocess.run([*again, name]).returncode != 0 for name in TARGETS))
