"""Lowers a collective to an exchange on the board: the blocks each member writes and reads."""

from kungfu.collective.layout import RankLayout
from kungfu.collective.programs._blocks import Block, Blocks, slices
from kungfu.collective.programs._program import Program, Stage
from kungfu.collective.strategies import Collective
from kungfu.native import lib

# A chunk should still be in the writer's cache when it is read, yet be worth a wait.
CHUNK_BYTES = 128 * 1024
_ONE_WAY = (Collective.BROADCAST, Collective.GATHER, Collective.SCATTER)
_NOTHING = Block(0, 0, 0)


def _roles(
    collective: Collective, blocks: Blocks, size: int, me: int, root: int
) -> tuple[int, list[Block], list[Block]]:
    """The mode, and for each member the block that we give it and the one we take from it."""
    members = range(size)
    nothing = [_NOTHING] * size

    def only(member: int, block: Block) -> list[Block]:
        return [block if other == member else _NOTHING for other in members]

    if collective == Collective.BROADCAST:
        return lib.KF_ALL_GATHER, only(root, blocks[0]), only(root, blocks[0])
    if collective == Collective.ALL_TO_ALL:
        row = [blocks[me * size + other] for other in members]
        return lib.KF_ALL_TO_ALL, row, [blocks[other * size + me] for other in members]
    every = [blocks[other] for other in members]
    on_root = every if me == root else nothing
    return {
        Collective.ALL_REDUCE: (lib.KF_ALL_REDUCE, every, every),
        Collective.REDUCE: (lib.KF_ALL_REDUCE, every, on_root),
        Collective.REDUCE_SCATTER: (lib.KF_REDUCE_SCATTER, every, every),
        Collective.ALL_GATHER: (lib.KF_ALL_GATHER, every, every),
        Collective.GATHER: (lib.KF_ALL_TO_ALL, only(root, blocks[me]), on_root),
        Collective.SCATTER: (lib.KF_ALL_TO_ALL, on_root, only(root, blocks[me])),
    }[collective]


def lower_exchange(
    program: Program,
    layout: RankLayout,
    collective: Collective,
    blocks: Blocks,
    longest: int,
    root: int,
    widest_type: int,
) -> Stage:
    """A stage on this rank's board. `longest` is the longest block on any member."""
    size, root = len(layout.members), layout.members.index(root)
    if collective in (Collective.ALL_REDUCE, Collective.REDUCE):
        blocks = slices(longest, size)
        longest = max(block.length for block in blocks.values())
    mode, send, receive = _roles(collective, blocks, size, layout.member, root)
    cells = 1 if mode == lib.KF_ALL_GATHER else size
    cell_bytes = min(CHUNK_BYTES, lib.KF_SLOT_BYTES // cells // 64 * 64)
    chunk = cell_bytes // lib.kf_type_size(widest_type)
    exchange = {
        "mode": mode,
        "root": root if collective == Collective.REDUCE else -1,
        "is_one_way": collective in _ONE_WAY or (mode == lib.KF_ALL_GATHER and size > 2),
        "send": program.new("kf_span[]", [(block.input, block.length) for block in send]),
        "receive": program.new("kf_span[]", [(block.output, block.length) for block in receive]),
        "chunk": chunk,
        "chunks": -(-longest // chunk),
        "cell_bytes": 0 if mode == lib.KF_ALL_GATHER else cell_bytes,
    }
    return {"exchange": program.new("kf_exchange *", exchange)}
