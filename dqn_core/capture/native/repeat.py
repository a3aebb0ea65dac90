"""Running a compiled function on many tables of addresses in one call, which takes the GIL back only once."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from dqn_core.capture.native.jit import compiled
from dqn_core.capture.native.linking import ENTRY

# Its own table has the function, the first of that function's tables, the bytes from one to the next, and their end.
_SOURCE = f"""define i32 @{ENTRY}(ptr %arguments) nounwind {{
entry:
%function = load ptr, ptr %arguments
%next.slot = getelementptr ptr, ptr %arguments, i64 1
%stride.slot = getelementptr ptr, ptr %arguments, i64 2
%end.slot = getelementptr ptr, ptr %arguments, i64 3
%stride = load i64, ptr %stride.slot
%end = load ptr, ptr %end.slot
br label %call
call:
%table = load ptr, ptr %next.slot
%fault = call i32 %function(ptr %table)
%fails = icmp ne i32 %fault, 0
br i1 %fails, label %done, label %advance
advance:
%next = getelementptr i8, ptr %table, i64 %stride
store ptr %next, ptr %next.slot
%is_last = icmp eq ptr %next, %end
br i1 %is_last, label %done, label %call
done:
ret i32 %fault
}}"""


def run_on_each(function: Callable[[Any], int], tables: np.ndarray) -> tuple[int, int]:
    """Call `function` on each row of `tables` until one fails. Return the last result, and how many rows passed."""
    first, stride = tables.ctypes.data, tables.strides[0]
    address = ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
    arguments = (ctypes.c_uint64 * 4)(address, first, stride, first + stride * len(tables))
    return compiled(_SOURCE)(arguments), (arguments[1] - first) // stride
