"""What generated host code needs and Numba lacks: addresses, raw loads and stores, atomics, and a bit cast."""

from typing import Any

from numba import types
from numba.extending import intrinsic


def _element(typing_context: Any, table: Any, slot: Any, size: Any, index: Any) -> Any:
    """Give the address of element `index`, of `size` bytes, in the buffer whose address is in `slot` of the table."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        table, slot, size, index = arguments
        start = builder.load(builder.gep(builder.inttoptr(table, table.type.as_pointer()), [slot]))
        return builder.add(start, builder.mul(size, index))

    return types.int64(*[types.int64] * 4), generate


def _field(typing_context: Any, structure: Any, offset: Any) -> Any:
    """Add an offset to an address. Numba takes far longer to work out the types of a `+`."""
    return types.int64(types.int64, types.int64), lambda context, builder, signature, arguments: builder.add(*arguments)


def _load(loaded: Any) -> Any:
    def load(typing_context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.load(builder.inttoptr(arguments[0], context.get_value_type(loaded).as_pointer()))

        return loaded(types.int64), generate

    return intrinsic(load)


def _store(typing_context: Any, address: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[1], builder.inttoptr(arguments[0], arguments[1].type.as_pointer()))
        return context.get_dummy_value()

    return (types.void(types.int64, value), generate) if value in (types.int32, types.float32) else None


def _atomic(operation: str) -> Any:
    def update(typing_context: Any, address: Any, value: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pointer = builder.inttoptr(arguments[0], arguments[1].type.as_pointer())
            return builder.atomic_rmw(operation, pointer, arguments[1], "monotonic")

        return (types.int32(types.int64, value), generate) if value == types.int32 else None

    return intrinsic(update)


def _second_if(comparison: str) -> Any:
    """Python's min and max keep the first operand on a tie, which decides the sign of a zero."""

    def choose(typing_context: Any, first: Any, second: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            compare = builder.fcmp_ordered if first == types.float32 else builder.icmp_signed
            return builder.select(compare(comparison, arguments[1], arguments[0]), arguments[1], arguments[0])

        return first(first, first), generate

    return intrinsic(choose)


def _float_from_bits(typing_context: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(types.float32))

    return types.float32(types.int32), generate


element, field = intrinsic(_element), intrinsic(_field)
load_float, load_int = _load(types.float32), _load(types.int32)
store, atomic_add, atomic_max = intrinsic(_store), _atomic("add"), _atomic("max")
first_min, first_max = _second_if("<"), _second_if(">")
float_from_bits = intrinsic(_float_from_bits)
