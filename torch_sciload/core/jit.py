"""Compiled kernels: the decorator, and the machine operations that numba has no words for."""

import contextlib
import ctypes
import functools
import gc
import os
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.compiler import Compiler
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.extending import intrinsic

F = TypeVar("F", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
_WANTED = -1


@functools.cache
def _fingerprint(folder: Path) -> str:
    texts = (path.read_bytes() for path in sorted(folder.glob("*.py")))
    return f"{zlib.crc32(b''.join(text for text in texts if b'jit' in text)):08x}"


class _Entry(Compiler):
    """Compiles what Python calls, with all its callees, to machine code."""

    def compile_extra(self, function: Any) -> Any:
        thresholds = gc.get_threshold()
        gc.set_threshold(*thresholds[:2], 1 << 30)  # a full collection walks all of torch
        try:
            return super().compile_extra(function)
        finally:
            gc.set_threshold(*thresholds)


class _Callee(Compiler):
    """Stops at LLVM code. numba would optimize it and make machine code, again for each caller."""

    def define_pipelines(self) -> Any:
        library = self.state.targetctx.codegen().create_library(self.state.func_id.func_qualname)

        def set_aside() -> None:
            module = library._shared_module = library._final_module
            for function in module.functions:
                if not function.is_declaration and function.linkage == binding.Linkage.external:
                    function.linkage = "linkonce_odr"  # several callees may bring the same one
            needed = (str(value) for value in module.global_variables if "NumbaEnv" in value.name)
            library._final_module = binding.parse_assembly("\n".join(needed))

        library._optimize_functions = lambda module: None
        library._optimize_final_module = set_aside
        self.state.library = library
        return super().define_pipelines()


def _entry(compile: Callable[..., Any], function: Any, **options: Any) -> Any:
    # numba checks a cached kernel against its own file only, yet compiles its callees into it.
    # The cache is named after the function, so the name covers every file that it can call into.
    folders = Path(__file__).parent, Path(function.__code__.co_filename).parent
    checked = "_checked" if numba.config.BOUNDSCHECK else ""  # type: ignore[attr-defined]
    function.__qualname__ += "_" + "".join(map(_fingerprint, folders)) + checked
    options.update(_OPTIONS, pipeline_class=_Entry)
    try:
        return compile(cache=True, **options)(function)
    except (RuntimeError, OSError):  # numba found no folder that it may write to, or no room
        return compile(**options)(function)


def kernel(function: F) -> F:
    """Compile ``function`` on first use, cached on disk. It runs free of the GIL.

    A kernel cannot allocate arrays: its caller passes them, or it uses `array_at`.
    """
    entry = _entry(numba.njit, function, nogil=True, no_cfunc_wrapper=True)
    # A full disk must not stop a read.
    entry._cache._guard_against_spurious_io_errors = lambda: contextlib.suppress(OSError)
    options = {**_OPTIONS, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    callee = functools.cache(lambda: numba.njit(pipeline_class=_Callee, **options)(function))
    # Other kernels get the callee, and the same one whatever constants they pass to it.
    entry.get_overload = lambda signature: callee().get_overload(signature)
    entry.get_call_template = lambda args, kws: callee().get_call_template(
        tuple(map(types.unliteral, args)), kws
    )
    return cast(F, entry)


_slots: dict[Callable[[], None], ctypes.c_int64] = {}  # 0, then _WANTED, then a kernel's address


def on_demand(function: Callable[..., int]) -> Any:
    """A kernel that is no part of its callers, so that only programs that need it wait for it.

    Other kernels call it with one tuple of its int64 arguments. Until Python calls its
    ``prepare()``, or `prepare_wanted`, it does nothing and returns 0, which must mean failure.
    """
    count, word = function.__code__.co_argcount, ir.IntType(64)
    slot, symbol = ctypes.c_int64(), f"sciload_{function.__name__}"
    binding.add_symbol(symbol, ctypes.addressof(slot))
    cfunc = functools.partial(numba.cfunc, types.int64(*[types.int64] * count))
    build = functools.cache(lambda: _entry(cfunc, function))

    def prepare() -> None:
        if slot.value <= 0:
            with global_compiler_lock:
                slot.value = build().address

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        place = builder.module.globals.get(symbol) or ir.GlobalVariable(
            builder.module, word, symbol
        )
        address = builder.load_atomic(place, "acquire", 8)
        result = cgutils.alloca_once_value(builder, word(0))
        with builder.if_else(builder.icmp_signed(">", address, word(0))) as (ready, not_yet):
            with ready:
                callee = builder.inttoptr(
                    address, ir.FunctionType(word, [word] * count).as_pointer()
                )
                builder.store(builder.call(callee, cgutils.unpack_tuple(builder, args[0])), result)
            with not_yet:
                builder.cmpxchg(place, word(0), word(_WANTED), "monotonic")
        return builder.load(result)

    def call(_: Any, arguments: Any) -> Any:
        return types.int64(types.UniTuple(types.int64, count)), emit

    operation = _operation(call)
    operation.prepare, _slots[prepare] = prepare, slot
    return operation


def prepare_wanted() -> bool:
    """Prepare each `on_demand` kernel that was called too soon. False if there is none."""
    wanted = [prepare for prepare, slot in list(_slots.items()) if slot.value == _WANTED]
    for prepare in wanted:
        prepare()
    return bool(wanted)


def _before_fork() -> None:
    global_compiler_lock.acquire()  # or a child could inherit it held, by a thread that it lacks
    # numba sets itself up for 0.3 s on a first call. Do it here, not in each worker of each epoch.
    cpu_target.target_context.refresh()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=global_compiler_lock.release,
    after_in_child=global_compiler_lock.release,
)


def _operation(typer: Callable[..., Any]) -> Any:
    """Declare a machine operation, for use in a function marked ``@kernel``."""
    return intrinsic(typer)


@_operation
def array_at(_: Any, address: Any, length: Any, dtype: Any) -> Any:
    """The memory at an address as a 1-D array. ``dtype`` is a class such as ``np.uint16``."""
    kind = types.Array(dtype.dtype, 1, "C")

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        itemsize = args[1].type(context.get_abi_sizeof(array.data.type.pointee))
        data = builder.inttoptr(args[0], array.data.type)
        layout = {"shape": [args[1]], "strides": [itemsize], "itemsize": itemsize}
        context.populate_array(array, data=data, meminfo=None, **layout)
        return array._getvalue()

    return kind(types.int64, types.int64, dtype), emit


@_operation
def address_of(_: Any, array: Any) -> Any:
    """The address of an array's first element."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        return builder.ptrtoint(data, ir.IntType(64))

    return types.int64(array), emit


@_operation
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """Copy ``size`` bytes between two addresses that do not overlap."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@_operation
def byteswap(_: Any, value: Any) -> Any:
    """An integer of 16 bits or more with its bytes reversed."""
    return value(value), lambda context, builder, signature, args: builder.bswap(args[0])


@_operation
def leading_zeros(_: Any, value: Any) -> Any:
    """The zero bits above an integer's highest one bit; its width if it is 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctlz(args[0], cgutils.false_bit)

    return value(value), emit


@_operation
def load_word(_: Any, array: Any, position: Any) -> Any:
    """The 8 bytes of a uint8 array from ``position``, aligned or not, as a native uint64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0])
        if context.enable_boundscheck:
            for index in args[1], builder.add(args[1], args[1].type(7)):
                cgutils.do_boundscheck(context, builder, index, data.nitems)
        word = builder.bitcast(builder.gep(data.data, [args[1]]), ir.IntType(64).as_pointer())
        return builder.load(word, align=1)

    return types.uint64(array, types.int64), emit


def _prefetch(locality: int) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flag = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        at = builder.inttoptr(args[0], cgutils.voidptr_t)
        builder.call(function, [at, flag(0), flag(locality), flag(1)])

    return _operation(lambda _, address: (types.void(types.int64), emit))


prefetch = _prefetch(2)  # starts loading an address into the cache; it never faults
prefetch_once = _prefetch(0)  # for what is read once, and should not push the batch out


def constant(function: Callable[[str], int]) -> Any:
    """Let kernels call ``function`` on a string literal. It runs once, as they are compiled."""

    def typer(_: Any, text: Any) -> Any:
        value = ir.IntType(64)(function(text.literal_value))
        return types.int64(text), lambda *_: value

    return intrinsic(prefer_literal=True)(typer)


char = constant(ord)


def _stack_space(_: Any, size: Any) -> Any:
    """The address of a constant number of bytes that last until the calling kernel returns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = cgutils.alloca_once(builder, ir.IntType(64), -(-size.literal_value // 8))
        return builder.ptrtoint(words, ir.IntType(64))

    return types.int64(size), emit


stack_space: Any = intrinsic(prefer_literal=True)(_stack_space)
