"""Covers every pair of options with few cases."""

from contextlib import contextmanager
from itertools import combinations, product


def in_pairs(is_valid=lambda **case: True, **options):
    """Valid cases, as dicts, among which each two values that can go together do so."""
    places = list(product(*(range(len(values)) for values in options.values())))
    cases = {
        frozenset(combinations(enumerate(place), 2)): case
        for place in places
        if is_valid(**(case := {k: options[k][i] for k, i in zip(options, place, strict=True)}))
    }
    missing = set().union(*cases)
    while missing:
        best = max(cases, key=lambda pairs: len(pairs & missing))
        missing -= best
        yield cases[best]


@contextmanager
def naming(case):
    try:
        yield
    except Exception as error:
        error.add_note(f"with {case}")
        raise
