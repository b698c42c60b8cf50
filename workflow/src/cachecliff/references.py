"""Teaches numba `jit.by_reference`. Imported only when a program has to be compiled.

numba passes a tuple of arrays by value, seven words for each. A reference is one word: the address of a list
that holds each array's address and length. Its arrays have one dimension and take no negative index.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_builtin, lower_getattr_generic, models, register_model, type_callable

from cachecliff.jit import by_reference

_WORD = ir.IntType(64)


class Reference(types.Type):  # type: ignore[misc]
    """To a named tuple of arrays, or to one array in it."""

    def __init__(self, target: Any) -> None:
        self.target = target
        super().__init__(f"Reference{target._code}")


@register_model(Reference)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, reference: Reference) -> None:
        super().__init__(manager, reference, _WORD.as_pointer())


def _refer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    words = cgutils.alloca_once(builder, _WORD, size=2 * len(signature.args[0]))
    for index, kind in enumerate(signature.args[0]):
        array = context.make_array(kind)(context, builder, builder.extract_value(values[0], index))
        builder.store(builder.ptrtoint(array.data, _WORD), builder.gep(words, [_WORD(2 * index)]))
        builder.store(array.nitems, builder.gep(words, [_WORD(2 * index + 1)]))
    return words


@infer_getattr
class _Fields(AttributeTemplate):  # type: ignore[misc]
    key = Reference

    def generic_resolve(self, reference: Reference, name: str) -> Reference:
        return Reference(reference.target[reference.target.fields.index(name)])


def _field(context: Any, builder: Any, reference: Reference, words: Any, name: str) -> Any:
    return builder.gep(words, [_WORD(2 * reference.target.fields.index(name))])


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    items = builder.inttoptr(
        builder.load(values[0]), context.get_data_type(signature.args[0].target.dtype).as_pointer()
    )
    return builder.gep(
        items, [context.cast(builder, values[1], signature.args[1], types.int64)], inbounds=True
    )


def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return context.unpack_value(builder, signature.return_type, _address(context, builder, signature, values))


def _set(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.args[0].target.dtype
    item = context.cast(builder, values[2], signature.args[2], kind)
    context.pack_value(builder, kind, item, _address(context, builder, signature, values))
    return context.get_dummy_value()


def _length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(builder.gep(values[0], [_WORD(1)]))


def _if_reference(kind: Any, result: Any) -> Any:
    return result if isinstance(kind, Reference) else None


type_callable(by_reference)(lambda _: lambda arrays: Reference(arrays))
type_callable(len)(lambda _: lambda array: _if_reference(array, types.int64))
type_callable(operator.getitem)(
    lambda _: lambda array, at: array.target.dtype if isinstance(array, Reference) else None
)
type_callable(operator.setitem)(lambda _: lambda array, at, item: _if_reference(array, types.none))
lower_builtin(by_reference, types.BaseNamedTuple)(_refer)
lower_getattr_generic(Reference)(_field)
lower_builtin(len, Reference)(_length)
lower_builtin(operator.getitem, Reference, types.Integer)(_get)
lower_builtin(operator.setitem, Reference, types.Integer, types.Any)(_set)
