"""Block-diagonal matrix products of a few dozen rows, in float32. A dense matrix is the case of one block.

BLAS spends longer packing such small operands than multiplying them, and Numba's `np.dot` would copy every block. So
these kernels read the operands where they lie, and keep a tile of the result in vector registers.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, codegen
from numba.extending import intrinsic

from offbeat.policies.kernels import kernel, subkernel

_HAS_AVX512 = "+avx512f" in codegen.get_host_cpu_features()
_LANES = 16 if _HAS_AVX512 else 8
# A tile takes half of the vector registers, of which AVX-512 has 32 and AVX2 has 16.
_WIDE_ROWS, _WIDE_VECTORS = 4, 4 if _HAS_AVX512 else 2
_NARROW_ROWS = 8
# This many rows of the right operand stay in the first-level cache while the left one passes by.
_DEPTH = 128


@kernel
def affine(x: np.ndarray, weight: np.ndarray, bias: np.ndarray, out: np.ndarray) -> None:
    """out = x @ block_diagonal(weight) + bias. `weight` is (blocks, inputs, outputs); an empty `bias` stands for 0."""
    blocks, inputs, outputs = weight.shape
    for row in range(len(out)):
        if len(bias):
            for j in range(len(bias)):
                out[row, j] = bias[j]
        else:
            for j in range(out.shape[1]):
                out[row, j] = 0
    for i in range(blocks):
        _add_product(x[:, i * inputs : (i + 1) * inputs], weight[i][:, ::1], out[:, i * outputs : (i + 1) * outputs])


@kernel
def add_outer_products(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> None:
    """Add the diagonal blocks of left.T @ right to `out`, (blocks, rows, columns). That is a weight's gradient."""
    blocks, rows, columns = out.shape
    for i in range(blocks):
        _add_product(left[:, i * rows : (i + 1) * rows].T, right[:, i * columns : (i + 1) * columns], out[i][:, ::1])


@subkernel
def _add_product(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    """c += a @ b. The rows of `b` and `c` must be contiguous."""
    rows, columns = c.shape
    wide_columns = columns - columns % (_WIDE_VECTORS * _LANES)
    for start in range(0, len(b), _DEPTH):
        stop = min(start + _DEPTH, len(b))
        for column in range(0, wide_columns, _WIDE_VECTORS * _LANES):
            for row in range(0, rows, _WIDE_ROWS):
                _add_wide_tile(a, b, c, row, column, start, stop)
        for column in range(wide_columns, columns, _LANES):
            for row in range(0, rows, _NARROW_ROWS):
                _add_narrow_tile(a, b, c, row, column, start, stop)


def _tile_intrinsic(rows: int, vectors: int, *, is_masked: bool) -> Any:
    """Make `f(a, b, c, row, column, start, stop)`, which adds a[:, start:stop] @ b[start:stop] to one tile of `c`.

    A tile that overhangs the last row repeats that row. With `is_masked`, it may overhang the last column too.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a, b, c = (context.make_array(signature.args[i])(context, builder, arguments[i]) for i in range(3))
        row, column, start, stop = arguments[3:]
        index = row.type
        height, width = cgutils.unpack_tuple(builder, c.shape)
        emit = _VectorBuilder(builder, builder.sub(width, column) if is_masked else None)

        tile_rows = [builder.add(row, index(i)) for i in range(rows)]
        last_row = builder.sub(height, index(1))
        tile_rows = [builder.select(builder.icmp_signed("<", i, height), i, last_row) for i in tile_rows]
        tile_columns = [builder.add(column, index(j * _LANES)) for j in range(vectors)]
        sums = [[cgutils.alloca_once_value(builder, emit.load(c, i, j)) for j in tile_columns] for i in tile_rows]

        with cgutils.for_range(builder, stop, start=start) as loop:
            rights = [emit.load(b, loop.index, j) for j in tile_columns]
            for i, row_sums in zip(tile_rows, sums, strict=True):
                left = emit.broadcast(builder.load(emit.address(a, i, loop.index)))
                for right, total in zip(rights, row_sums, strict=True):
                    builder.store(emit.multiply_add(left, right, builder.load(total)), total)

        for i, row_sums in zip(tile_rows, sums, strict=True):
            for j, total in zip(tile_columns, row_sums, strict=True):
                emit.store(builder.load(total), c, i, j)

    def add_tile(_context: Any, a: Any, b: Any, c: Any, row: Any, column: Any, start: Any, stop: Any) -> Any:
        return types.void(a, b, c, *[types.intp] * 4), generate

    return intrinsic(add_tile)


class _VectorBuilder:
    """Emits LLVM instructions on vectors of `_LANES` floats, of which only the first `count` touch memory, if given."""

    def __init__(self, builder: Any, count: Any | None) -> None:
        self._builder, self._type = builder, ir.VectorType(ir.FloatType(), _LANES)
        self._mask = None
        if count is not None:
            lanes = ir.Constant(ir.VectorType(count.type, _LANES), list(range(_LANES)))
            self._mask = builder.icmp_signed("<", lanes, self.broadcast(count))

    def address(self, array: Any, row: Any, column: Any) -> Any:
        builder = self._builder
        row_stride, column_stride = cgutils.unpack_tuple(builder, array.strides)
        offset = builder.add(builder.mul(row, row_stride), builder.mul(column, column_stride))
        byte = builder.gep(builder.bitcast(array.data, cgutils.voidptr_t), [offset])
        return builder.bitcast(byte, array.data.type)

    def broadcast(self, value: Any) -> Any:
        undefined = ir.Constant(ir.VectorType(value.type, _LANES), ir.Undefined)
        first_lane = self._builder.insert_element(undefined, value, cgutils.int32_t(0))
        return self._builder.shuffle_vector(first_lane, undefined, ir.VectorType(cgutils.int32_t, _LANES)(None))

    def multiply_add(self, left: Any, right: Any, total: Any) -> Any:
        return self._call(f"llvm.fmuladd.v{_LANES}f32", self._type, left, right, total)

    def load(self, array: Any, row: Any, column: Any) -> Any:
        pointer = self._builder.bitcast(self.address(array, row, column), self._type.as_pointer())
        if self._mask is None:
            return self._builder.load(pointer, align=4)
        arguments = pointer, cgutils.int32_t(4), self._mask, self._type(None)
        return self._call(f"llvm.masked.load.v{_LANES}f32", self._type, *arguments)

    def store(self, value: Any, array: Any, row: Any, column: Any) -> None:
        pointer = self._builder.bitcast(self.address(array, row, column), self._type.as_pointer())
        if self._mask is None:
            self._builder.store(value, pointer, align=4)
        else:
            self._call(f"llvm.masked.store.v{_LANES}f32", ir.VoidType(), value, pointer, cgutils.int32_t(4), self._mask)

    def _call(self, name: str, result_type: Any, *arguments: Any) -> Any:
        function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
        return self._builder.call(cgutils.get_or_insert_function(self._builder.module, function_type, name), arguments)


_add_wide_tile = _tile_intrinsic(_WIDE_ROWS, _WIDE_VECTORS, is_masked=False)
_add_narrow_tile = _tile_intrinsic(_NARROW_ROWS, 1, is_masked=True)
