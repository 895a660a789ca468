"""The targets of `make fuzz`, on their seeds and on what fuzzing has found."""

import pytest

from kungfu.cluster import parse_hosts
from support.fuzz import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_every_cut_and_changed_byte_of_the_seeds(name):
    feed, seeds = TARGETS[name]
    for seed in seeds:
        for index in range(len(seed) + 1):
            feed(seed[:index])
            for byte in b"\x00\x80\xff-":
                feed(seed[:index] + bytes([byte]) + seed[index + 1 :])


@pytest.mark.parametrize("scope", ["eÿth", "e" * 2000])
def test_the_scope_of_an_address_must_be_an_interfaces_name(scope):
    with pytest.raises(ValueError, match="not a host name or an IP address"):
        parse_hosts(f"[fe80::1%{scope}]:2")
