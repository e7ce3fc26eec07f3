"""Records functional collectives, which DTensor and compiled graphs call as operators instead of as group methods."""

import sys
from typing import Any

from . import signatures, torch_calls, torch_compile
from .recorder import recorder
from .signatures import Describer
from .torch_groups import groups
from .wrapping import Function, hide_frame

_OPERATORS: dict[str, Describer] = {
    "all_reduce": signatures.functional_all_reduce,
    "all_reduce_": signatures.functional_all_reduce,
    "all_reduce_coalesced": signatures.functional_all_reduce,
    "all_reduce_coalesced_": signatures.functional_all_reduce,
    "broadcast": signatures.functional_broadcast,
    "broadcast_": signatures.functional_broadcast,
    "all_gather_into_tensor": signatures.functional_all_gather,
    "all_gather_into_tensor_out": signatures.functional_all_gather,
    "all_gather_into_tensor_coalesced": signatures.functional_all_gather,
    "reduce_scatter_tensor": signatures.functional_reduce_scatter,
    "reduce_scatter_tensor_out": signatures.functional_reduce_scatter,
    "reduce_scatter_tensor_coalesced": signatures.functional_reduce_scatter,
    "all_to_all_single": signatures.functional_all_to_all,
}


class _Operator:
    """Stands in for the C++ function inside an operator object, whose type and hash torch's compilers rely on."""

    def __init__(self, original: Function, call: Function) -> None:
        self._original = original
        self._call = call

    @property
    def __call__(self) -> Function:
        return self._call

    def __hash__(self) -> int:
        return hash(self._original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


def install() -> None:
    namespace = sys.modules["torch"].ops._c10d_functional
    for name in (*_OPERATORS, "wait_tensor"):
        packet = getattr(namespace, name, None)
        for operator in (packet.default, packet) if packet else ():
            original = operator._op
            call = _recording(original, _OPERATORS[name]) if name in _OPERATORS else torch_calls.waiting(original)
            operator._op = _Operator(original, call)
            operator._op.__module__ = original.__module__
    torch_compile.hide_guard()


def _recording(original: Function, describe: Describer) -> Function:
    torch = sys.modules["torch"]
    real_types, modes = (torch.Tensor, torch.nn.Parameter), torch._C._len_torch_dispatch_stack

    def is_real(first: Any) -> bool:
        """While torch traces, or hands the call to a subclass or a mode, nothing is sent yet."""
        tensor = first[0] if type(first) is list and first else first
        return type(tensor) in real_types and not tensor.is_meta and not modes() and not _nested

    def call(*args: Any, **kwargs: Any) -> Any:
        global _nested
        token = None
        real = recorder.safely(is_real, args[0]) if args else False
        if real:
            group = args[-1]
            token = torch_calls.begin(
                groups.get(group if type(group) is str else id(group)), group, describe, args, kwargs, False
            )
        if token is None:
            return original(*args, **kwargs)
        _nested = True
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            recorder.safely(torch_calls.fail, token, error)
            hide_frame(error)
            raise
        finally:
            _nested = False
        torch_calls.end(token, result)
        return result

    return call


_nested = False
"""A torch function mode calls the operator a second time from inside the first."""
