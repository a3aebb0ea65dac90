"""Making slow imports quicker, and their pages fit to be shared with forks."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Keep the garbage collector away from what the block creates, now and later.

    Imports leave little garbage, and looking for it takes a tenth of their time. In a fork, it would also copy every
    page that holds an object.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if was_enabled:
            gc.enable()
