"""The collectives, each written once. The blocking, handle and awaited forms all run these."""

from kungfu.collective.operations._compression import ErrorFeedback as ErrorFeedback
from kungfu.collective.operations._compression import check_compression as check_compression
from kungfu.collective.operations._control import all_gather_object as all_gather_object
from kungfu.collective.operations._control import barrier as barrier
from kungfu.collective.operations._control import broadcast_object as broadcast_object
from kungfu.collective.operations._control import consensus as consensus
from kungfu.collective.operations._control import gather_object as gather_object
from kungfu.collective.operations._control import scatter_object as scatter_object
from kungfu.collective.operations._data_movement import all_gather as all_gather
from kungfu.collective.operations._data_movement import all_to_all as all_to_all
from kungfu.collective.operations._data_movement import broadcast as broadcast
from kungfu.collective.operations._data_movement import gather as gather
from kungfu.collective.operations._data_movement import parse_scatter_header as parse_scatter_header
from kungfu.collective.operations._data_movement import scatter as scatter
from kungfu.collective.operations._reductions import all_reduce as all_reduce
from kungfu.collective.operations._reductions import grouped_all_reduce as grouped_all_reduce
from kungfu.collective.operations._reductions import reduce as reduce
from kungfu.collective.operations._reductions import reduce_scatter as reduce_scatter
from kungfu.collective.operations._reductions import scan as scan
from kungfu.collective.operations._request import EngineRequest as EngineRequest
from kungfu.collective.operations._request import Operation as Operation
from kungfu.collective.operations._request import refusal as refusal
from kungfu.collective.operations._request import share_numbers as share_numbers
from kungfu.collective.operations._signature import Signature as Signature
from kungfu.collective.operations._signature import hash_text as hash_text
from kungfu.collective.operations._signature import mismatch_error as mismatch_error
