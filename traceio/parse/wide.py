"""Steps for kernels that take many bytes at once. An array needs `PADDING` bytes past the last one used."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

PADDING = _WIDTH = 32

_WORD, _BYTE = ir.IntType(64), ir.IntType(8)
_VECTOR = ir.VectorType(_BYTE, _WIDTH)


def _pointer(context: Any, builder: Any, kind: Any, place: Any, to: Any) -> Any:
    array, at = place
    start = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [at]), to.as_pointer())


@intrinsic
def word(typing: Any, data: Any, at: Any) -> Any:
    """Eight bytes as a number, the first one lowest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, data, arguments, _WORD), align=1)

    return types.int64(data, types.int64), emit


@intrinsic
def copy(typing: Any, source: Any, at: Any, target: Any, to: Any) -> Any:
    """Copy `PADDING` bytes."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = builder.load(_pointer(context, builder, source, arguments[:2], _VECTOR), align=1)
        builder.store(value, _pointer(context, builder, target, arguments[2:], _VECTOR), align=1)

    return types.void(source, types.int64, target, types.int64), emit


def _run(ends: Any) -> Any:
    """A step that counts the bytes, up to `PADDING`, before the first that meets any of these comparisons."""

    @intrinsic
    def count(typing: Any, data: Any, at: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            vector = builder.load(_pointer(context, builder, data, arguments, _VECTOR), align=1)
            bits = ir.Constant(_WORD, 1 << _WIDTH)
            for sign, letter in ends:
                met = builder.icmp_unsigned(sign, vector, ir.Constant(_VECTOR, [ord(letter)] * _WIDTH))
                bits = builder.or_(bits, builder.zext(builder.bitcast(met, ir.IntType(_WIDTH)), _WORD))
            return builder.cttz(bits, ir.Constant(ir.IntType(1), 1))

        return types.int64(data, types.int64), emit

    return count


plain_letters = _run([("==", '"'), ("==", "\\"), ("<", " ")])
digits = _run([("<", "0"), (">", "9")])
