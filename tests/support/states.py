"""Takes a State through the steps that `kf.elastic.run` makes after a change, with no change.

These are the only calls that tests make to the methods which a State keeps for `run`.
"""

import struct
import zlib
from pathlib import Path

import msgpack

import kungfu as kf
from kungfu._core import join_world
from support import ROOT

# Checkpoints that earlier releases wrote. They must never be made anew.
STORED = ROOT / "tests/api/elastic/stored"


def enter(state):
    """Starts the State as a job does, so that it resumes and may write checkpoints."""
    kf.elastic.run(lambda state: None)(state)
    return state


def roll_back(state):
    state._roll_back()


def prepare_sync(state, **options):
    return state._prepare_sync(**options)


def sync(state, source, **options):
    state._sync(join_world(), source, **options)


def begin_membership(state):
    state._on_new_membership()


def commit_number(state):
    return state._commit_number


def read_checkpoint(path):
    """The header and the arrays of a file's plain fields. It must have no inherited ones."""
    whole = Path(path).read_bytes()
    start = 28 + struct.unpack_from("<Q", whole, 20)[0]
    end = whole.rindex(msgpack.packb("fields")) - 9
    return msgpack.unpackb(whole[28:start]), whole[start:end]


def write_checkpoint(path, header, data):
    """Writes a file as the manual describes the format."""
    body = b"\x89KUNGFU\n" + struct.pack("<IQ", 2, 1)
    for contents, arrays in ((header, data), ({"fields": {}, "arrays": [], "pickled": {}}, b"")):
        packed = msgpack.packb(contents)
        body += struct.pack("<Q", len(packed)) + packed + arrays
    Path(path).write_bytes(body + struct.pack("<I", zlib.crc32(body)))
