"""This module compiles a kernel to an object file. It alone loads Numba.

Numba types each function and lowers it to LLVM's language. Left to itself it would then optimise
each one and generate its machine code, and do so again in every caller. Here a kernel is linked
with all that it calls first, and optimised once.
"""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import compiler, ir_utils, untyped_passes
from numba.core import ir as numba_ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.registry import cpu_target
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_cast,
    lower_getattr_generic,
    models,
    register_model,
    typeof_impl,
)

from lknn.kernels.arguments import ArrayKind, Kind, TupleKind, size
from lknn.kernels.jit import Inlined
from lknn.kernels.simd import F16, F32, F64, I8, I32, I64, Array, Code, Value, Vectorized
from lknn.kernels.target import ENTRY, target_machine

_NUMBERS = {F32: types.float32, F64: types.float64, I64: types.int64}


def compile_kernel(function: Callable[..., None], kinds: Sequence[Kind]) -> bytes:
    """Return the object file of a kernel, for arguments of these kinds."""
    with global_compiler_lock:
        lowered = _lower(function, tuple(map(_numba_type, kinds)))
        module = _linked(_entry(lowered, kinds), lowered.library)
        machine = target_machine()
        passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(3))
        passes.getModulePassManager().run(module, passes)
        return bytes(machine.emit_object(module))


class _HalfType(types.Number):
    """Numba has no float16 on a CPU. This type can be read from an array, and then widened."""

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return {types.float32: Conversion.promote, types.float64: Conversion.safe}.get(other)

    def unify(self, context: Any, other: Any) -> Any:
        return other if isinstance(other, types.Float) else None


_HALF = _HalfType("half")
register_model(_HalfType)(lambda manager, half: models.PrimitiveModel(manager, half, F16))


@lower_cast(_HalfType, types.Float)
def _widen(context: Any, builder: Any, half: Any, wide: Any, value: Any) -> Any:
    return Value(builder, value).to(context.get_value_type(wide)).raw


class _TupleType(types.Type):
    """This is Numba's type for a named tuple in the table of arguments."""

    def __init__(self, kind: TupleKind) -> None:
        self.fields = dict(zip(kind.names, kind.kinds, strict=True))
        self.offsets = dict(zip(kind.names, _offsets(kind.kinds), strict=True))
        self._kind = kind
        # The name goes into every symbol, so it is kept short.
        super().__init__(f"tuple{abs(hash(kind)):x}")

    @property
    def key(self) -> TupleKind:
        return self._kind


register_model(_TupleType)(models.OpaqueModel)


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = _TupleType

    def generic_resolve(self, owner: _TupleType, name: str) -> Any:
        return _numba_type(owner.fields[name]) if name in owner.fields else None


@lower_getattr_generic(_TupleType)
def _read_field(context: Any, builder: Any, owner: _TupleType, table: Any, name: str) -> Any:
    return _read(context, builder, table, owner.offsets[name], owner.fields[name])


def _offsets(kinds: Sequence[Kind]) -> list[int]:
    return [sum(map(size, kinds[:position])) for position in range(len(kinds))]


def _numba_type(kind: Kind) -> Any:
    if isinstance(kind, ArrayKind):
        element = (
            _HALF if (dtype := np.dtype(kind.dtype)) == np.float16 else numba.from_dtype(dtype)
        )
        return types.Array(element, kind.dimensions, "C")
    if isinstance(kind, TupleKind):
        return _TupleType(kind)
    return getattr(types, kind) if isinstance(kind, str) else types.int64


def _read(context: Any, builder: Any, table: Any, offset: int, kind: Kind) -> Any:
    """Emit code that reads the value at an offset in the table of arguments."""
    if isinstance(kind, int):  # This is a `Fixed` field of a tuple inside another.
        return I64(kind)
    address = builder.gep(table, [I64(offset)], inbounds=True)
    if isinstance(kind, TupleKind):
        return address
    stored = context.get_value_type(_numba_type(kind))
    return builder.load(builder.bitcast(address, stored.as_pointer()))


@register_pass(mutates_CFG=False, analysis_only=False)
class _FixConstants(FunctionPass):
    """This pass puts their values in place of `Fixed` fields, so that Numba prunes on them."""

    _name = "lknn_fix_constants"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        code = state.func_ir
        for block in code.blocks.values():
            for assignment in block.find_insts(numba_ir.Assign):
                if getattr(read := assignment.value, "op", None) != "getattr":
                    continue
                owner = ir_utils.guard(ir_utils.get_definition, code, read.value)
                if isinstance(owner, numba_ir.Arg):
                    kind = getattr(state.args[owner.index], "fields", {}).get(read.attr)
                    if isinstance(kind, int):
                        assignment.value = numba_ir.Const(kind, read.loc)
        code._definitions = ir_utils.build_definitions(code.blocks)
        return True


class _Pipeline(compiler.CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_FixConstants, untyped_passes.IRProcessing)
        passes.finalize()
        return [passes]


class _Library(JITCodeLibrary):
    """This library only collects a function's unoptimised code, and the libraries it calls."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def finalize(self) -> None:
        self._finalized = True


@functools.cache
def _lower(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Have Numba type a function and lower it. Its result has the signature and the library."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline, flags.error_model = True, "numpy"
    # Kernels never allocate, so they need no reference counts, which cost an atomic operation
    # each time an array is passed along.
    flags.nrt = False
    typing, target = cpu_target.typing_context, cpu_target.target_context
    library = _Library(target.codegen(), function.__name__)
    return compiler.compile_extra(
        typing, target, function, argument_types, None, flags, {}, library, _Pipeline
    )


@typeof_impl.register(Inlined)
@typeof_impl.register(Vectorized)
def _type_of_helper(helper: Inlined | Vectorized, _: Any) -> Any:
    return _as_intrinsic(helper)


@functools.cache
def _as_intrinsic(helper: Inlined | Vectorized) -> Any:
    """Teach Numba to call a helper, and return the helper's type."""

    def typed(typing_context: Any, *given: Any) -> Any:
        given = tuple(map(types.unliteral, given))
        if isinstance(helper, Inlined):
            lowered = _lower(helper.function, given)
            return lowered.signature, functools.partial(_call, lowered)
        if any(isinstance(kind, types.Array) and kind.layout != "C" for kind in given):
            return None
        numbers = [_NUMBERS[element] for element in helper.returns]
        returns = types.Tuple(numbers) if len(numbers) > 1 else next(iter(numbers), types.none)
        return returns(*given), functools.partial(_emit, helper)

    # Numba reads the number of arguments from the signature, where it skips the first.
    count = helper.function.__code__.co_argcount + isinstance(helper, Inlined)
    names = (
        inspect.Parameter(f"x{n}", inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in range(count)
    )
    typed.__signature__ = inspect.Signature(list(names))  # type: ignore[attr-defined]
    typed.__name__ = helper.function.__name__
    registered = intrinsic(typed)
    cpu_target.typing_context.refresh()
    return cpu_target.typing_context.resolve_value_type(registered)


def _call(lowered: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    context.add_linking_libs([lowered.library])
    return context.call_internal(builder, lowered.fndesc, signature, arguments)


def _emit(helper: Vectorized, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    def wrap(kind: Any, raw: Any) -> Array | Value:
        if not isinstance(kind, types.Array):
            return Value(builder, raw)
        array = context.make_array(kind)(context, builder, raw)
        return Array(builder, array.data, array.shape)

    result = helper.function(Code(builder), *map(wrap, signature.args, arguments))
    if isinstance(result, tuple):
        return context.make_tuple(builder, signature.return_type, [part.raw for part in result])
    return context.get_dummy_value() if result is None else result.raw


def _entry(lowered: Any, kinds: Sequence[Kind]) -> Any:
    """Make the function that reads the table, calls the kernel, and returns whether it failed."""
    context, described = lowered.target_context, lowered.fndesc
    module = context.create_module(ENTRY)
    function = ir.Function(module, ir.FunctionType(I32, [I8.as_pointer()]), ENTRY)
    (table,), builder = function.args, ir.IRBuilder(function.append_basic_block())
    # These tell LLVM that no store changes the table, so that its reads can leave the loops.
    table.add_attribute("noalias")
    table.attributes.dereferenceable = sum(map(size, kinds))
    places = zip(_offsets(kinds), kinds, strict=True)
    arguments = [_read(context, builder, table, offset, kind) for offset, kind in places]
    status, _ = context.call_internal_no_propagate(builder, described, lowered.signature, arguments)
    builder.ret(builder.zext(status.is_error, I32))
    return llvm.parse_assembly(str(module))


def _linked(module: Any, library: Any) -> Any:
    """Link into the entry's module every function that it needs, each visible only there."""
    for part in dict.fromkeys(_libraries(library)):
        module.link_in(part._get_module_for_linking(), preserve=True)
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != ENTRY:
            symbol.linkage = "internal"
    return module


def _libraries(library: Any) -> Iterator[Any]:
    """Yield a library, and after it those that it calls. Numba's own hold their callees already."""
    yield library
    for called in dict.fromkeys(
        library._linking_libraries if isinstance(library, _Library) else ()
    ):
        yield from _libraries(called)
