"""Capture the local variables of a cell's `step`, which name the signals that `probe` shows."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def call_and_capture_locals(
    function: Callable[..., Any], call: Callable[[], Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the result of `call()`, and the locals of `function` when it returned."""
    code = inspect.unwrap(function).__code__
    variables: dict[str, Any] = {}

    def record_return(frame: FrameType, event: str, _: Any) -> None:
        if event == "return" and frame.f_code is code:
            variables.update(frame.f_locals)

    if sys.getprofile() is not None:  # an active profiler could not be restored afterwards
        return call(), variables
    sys.setprofile(record_return)
    try:
        return call(), variables
    finally:
        sys.setprofile(None)
