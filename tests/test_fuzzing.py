"""The targets of `make fuzz`, on their seeds and on what fuzzing has found."""

import json
import random
from contextlib import suppress
from itertools import islice

import msgpack
import pytest

from kungfu.cluster.hosts import parse_hosts
from support import fuzz_engines, fuzz_formats, fuzz_mailbox, fuzz_peers, fuzz_records, fuzz_stores
from support.fuzz import TARGETS, mutations

ODD_VALUES = [
    None,
    True,
    -1,
    2**64 - 1,
    0.5,
    float("inf"),
    float("nan"),
    "",
    "O",
    [],
    [[]],
    {"": 0},
]
# These make connections, and so get fewer inputs.
CONNECTING = [*fuzz_peers.TARGETS, *fuzz_stores.TARGETS]
CODECS = [(json.loads, lambda value: json.dumps(value).encode()), (msgpack.unpackb, msgpack.packb)]


@pytest.mark.parametrize("name", sorted(TARGETS.keys() - {*CONNECTING, "engines"}))
def test_every_cut_and_changed_byte_of_the_seeds(name):
    feed, seeds = TARGETS[name]
    for seed in seeds:
        for index in range(len(seed) + 1):
            feed(seed[:index])
            for byte in b"\x00\x80\xff-":
                feed(seed[:index] + bytes([byte]) + seed[index + 1 :])


def with_one_odd_value(value):
    yield from ODD_VALUES
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            for changed in with_one_odd_value(value[key]):
                (copy := value.copy())[key] = changed
                yield copy


@pytest.mark.parametrize("name", [*fuzz_formats.TARGETS, *CONNECTING, "status", "announcement"])
def test_well_formed_documents_with_odd_values(name):
    feed, seeds = TARGETS[name]
    inputs = []
    for seed in seeds:
        for decode, encode in CODECS:
            with suppress(ValueError):
                inputs += map(encode, with_one_odd_value(decode(seed)))
    if name in CONNECTING:
        inputs = inputs or list(islice(mutations(seeds, random.Random(0)), 40))
        inputs = random.Random(0).sample(inputs, 40)
    for data in [*seeds, *inputs, b"[" * 5000, b"\x91" * 5000]:
        feed(data)


@pytest.mark.parametrize(
    "name", [*fuzz_engines.TARGETS, *fuzz_mailbox.TARGETS, *fuzz_records.TARGETS]
)
def test_a_seeded_run_of_the_parsers_in_c(name):
    feed, seeds = TARGETS[name]
    for data in [*seeds, *islice(mutations(seeds, random.Random(0)), 500)]:
        feed(data)


@pytest.mark.parametrize("scope", ["eÿth", "e" * 2000])
def test_the_scope_of_an_address_must_be_an_interfaces_name(scope):
    with pytest.raises(ValueError, match="not a host name or an IP address"):
        parse_hosts(f"[fe80::1%{scope}]:2")
