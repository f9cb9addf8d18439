"""8-bit JPEG to planes, from inside kernels, by the libjpeg-turbo that imagecodecs ships.

For the usual samplings libjpeg stops at Y, Cb and Cr. Its own sums then make red, green and blue
here, straight into planes, which is quicker than to interleave them and part them again.
"""

from typing import Any

import imagecodecs
import numpy as np
from imagecodecs import _jpeg8
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ..core.jit import address_of, array_at, copy_bytes, kernel
from ..core.syscalls import Bytes, bundled
from .kind import room
from .planes import deal

# Offsets in jpeglib.h's structures, in 4-byte words. They are the same in both of its ABIs.
_WIDTH, _HEIGHT, _CHANNELS, _SPACE, _RAW = 12, 13, 14, 15, 23  # of jpeg_decompress_struct
_ACROSS, _DOWN, _COMPONENT_WORDS = 2, 3, 24  # of jpeg_component_info
_COMPONENTS = 38  # a pointer of jpeg_decompress_struct, in 8-byte words
_YCBCR = 3
# The start of the room has a message, those structures, a jmp_buf, and the addresses of rows.
_STATE, _MANAGER, _JUMP, _POINTERS, _LINES = 256, 1024, 1280, 2048, 3072
_RING = 32  # how many rows of each component are kept: two bands
_PADDING = 64  # loops over a multiple of this many pixels have no slow remainder
_ABI = np.array((80, 656) if "/8" in imagecodecs.jpeg8_version() else (62, 632))  # version, size

_long = types.int64
_operation: Any = intrinsic


def _function(name: str, arguments: int, result: Any = types.int32) -> Any:
    return bundled(_jpeg8, name, result(*[_long] * arguments))


_standard_errors, _create = _function("jpeg_std_error", 1), _function("jpeg_CreateDecompress", 3)
_from_memory, _read_header = _function("jpeg_mem_src", 3), _function("jpeg_read_header", 2)
_start, _finish = _function("jpeg_start_decompress", 1), _function("jpeg_finish_decompress", 1)
_read_lines, _read_band = _function("jpeg_read_scanlines", 3), _function("jpeg_read_raw_data", 3)
_destroy = _function("jpeg_destroy", 1)


@_operation
def _escaped(_: Any, state: Any) -> Any:
    """``setjmp``: False now, and True when libjpeg has an error or a warning.

    libjpeg's handlers must not return, so two are written here that keep its message and jump back.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, flag, module = ir.IntType(64), ir.IntType(32), builder.module

        def field(code: Any, address: Any, offset: int) -> Any:
            return code.inttoptr(code.add(address, word(offset)), word.as_pointer())

        def call(code: Any, name: str, *values: Any) -> Any:
            kind = ir.FunctionType(flag, [value.type for value in values])
            function = cgutils.get_or_insert_function(module, kind, name)
            function.attributes.add("returns_twice" if name == "_setjmp" else "noreturn")
            return code.call(function, values)

        for slot, name in enumerate(["error_exit", "emit_message"]):
            handler = ir.Function(module, ir.FunctionType(ir.VoidType(), [word, flag]), name)
            handler.linkage, (state, level) = "internal", handler.args
            code = ir.IRBuilder(handler.append_basic_block())
            with code.if_then(code.icmp_signed("<", level, flag(0)) if slot else cgutils.true_bit):
                words = ir.FunctionType(ir.VoidType(), [word, word]).as_pointer()
                format_message = code.load(field(code, state, _MANAGER - _STATE + 24))
                message = code.sub(state, word(_STATE))
                code.call(code.inttoptr(format_message, words), [state, message])
                call(code, "_longjmp", code.add(state, word(_JUMP - _STATE)), flag(1))
            code.ret_void()
            place = field(builder, args[0], _MANAGER - _STATE + 8 * slot)
            builder.store(builder.ptrtoint(handler, word), place)
        jumped = call(builder, "_setjmp", builder.add(args[0], word(_JUMP - _STATE)))
        return builder.icmp_signed("!=", jumped, flag(0))

    return types.boolean(types.int64), emit


def room_for(width: int) -> Bytes:
    """Where `decode` can work on pictures up to this wide."""
    return room("codec", _LINES + (3 * _RING + 2) * (width + 2 * _PADDING))


def complaint(room: Bytes) -> str:
    """Why `decode` failed. It is empty if the picture has another shape."""
    return room[:_STATE].tobytes().partition(b"\0")[0].decode()


@kernel
def decode(data: int, size: int, shape: tuple[int, int, int], out: int, room: Bytes) -> bool:
    """From a file at one address to ``(C, H, W)`` at another. It stops at the first warning."""
    state = address_of(room) + _STATE
    room[0], pointers = 0, array_at(state, 2, np.int64)
    pointers[0], pointers[1] = address_of(room) + _MANAGER, 0  # and no memory to free yet
    _standard_errors(pointers[0])
    done = False if _escaped(state) else _decode(data, size, shape, out, room)
    _destroy(state)
    return done


@kernel
def _decode(data: int, size: int, shape: tuple[int, int, int], out: int, room: Bytes) -> bool:
    state, (channels, height, width) = address_of(room) + _STATE, shape
    fields, line = array_at(state, _RAW + 1, np.int32), address_of(room) + _LINES
    _create(state, _ABI[0], _ABI[1])
    _from_memory(state, data, size)
    _read_header(state, 1)
    if fields[_CHANNELS] != channels or fields[_HEIGHT] != height or fields[_WIDTH] != width:
        return False
    components = array_at(state, _COMPONENTS + 1, np.int64)[_COMPONENTS]
    factors = array_at(components, channels * _COMPONENT_WORDS, np.int32)
    across, down = factors[_ACROSS], factors[_DOWN]
    raw = channels == 3 and down <= across <= 2 and width > 4
    for at in range(_COMPONENT_WORDS, len(factors), _COMPONENT_WORDS):
        raw &= factors[at + _ACROSS] == factors[at + _DOWN] == 1
    fields[_RAW] = raw
    _start(state)
    planes = array_at(out, channels * height * width, np.uint8)
    if raw and not _read_bands(room, across, down, fields[_SPACE] == _YCBCR, width, planes):
        return False
    pointer = array_at(address_of(room) + _POINTERS, 1, np.int64)
    for y in range(0 if raw else height):
        pointer[0] = out + y * width if channels == 1 else line
        _read_lines(state, address_of(pointer), 1)
        for k in range(channels * (channels > 1)):
            deal(room[_LINES + k :], channels, planes[(k * height + y) * width :][:width])
    _finish(state)
    return True


@kernel
def _read_bands(room: Bytes, across: int, down: int, ycbcr: bool, width: int, out: Bytes) -> bool:
    """Read 8 rows of chroma at a time. A row is finished once the chroma below it is known."""
    area, padded = len(out) // 3, width + -width % _PADDING
    height, stride, done = area // width, padded + _PADDING, 0
    pointers = array_at(address_of(room) + _POINTERS, 3 + 3 * 16, np.int64)
    first = address_of(room) + _LINES
    apart, spare = _RING * stride, first + 3 * _RING * stride
    for top in range(0, height, 8 * down):
        for k in range(3):
            pointers[k] = address_of(pointers) + 8 * (3 + 16 * k)
            for y in range(8 if k else 8 * down):
                line = (top >> down - 1 if k else top) + y & _RING - 1
                pointers[3 + 16 * k + y] = first + k * apart + line * stride
        if _read_band(address_of(room) + _STATE, address_of(pointers), 8 * down) != 8 * down:
            return False
        for k in range(16 * (across - 1)):  # repeat the chroma at each edge
            edges = array_at(pointers[19 + k + (k & 8)] - 1, (width + 5) // 2, np.uint8)
            edges[0], edges[-1] = edges[1], edges[-2]
        while done < (height if top + 8 * down >= height else top + 8 * down - 1):
            near = done >> down - 1
            far = min(max(near + (down - 1) * (2 * (done & 1) - 1), 0), height - 1 >> down - 1)
            luma = first + (done & _RING - 1) * stride
            cb, far = (
                first + apart + (near & _RING - 1) * stride,
                first + apart + (far & _RING - 1) * stride,
            )
            cr, at = cb + apart, address_of(out) + done * width
            if across == 2:
                _upsample(cb, far, down, padded, spare)
                _upsample(cr, far + apart, down, padded, spare + stride)
                cb, cr = spare, spare + stride
            if ycbcr:  # the padding of a row is overwritten by later rows
                _to_rgb(luma, cb, cr, padded if done * width + padded <= area else width, at, area)
            else:
                copy_bytes(at, luma, width)
                copy_bytes(at + area, cb, width)
                copy_bytes(at + 2 * area, cr, width)
            done += 1
    return True


# Below, NumPy's functions keep integers narrow, and so vectors long. Operators would widen them.
_add, _times, _shift = np.add, np.multiply, np.right_shift


@kernel
def _upsample(near: int, far: int, down: int, width: int, out: int) -> None:
    """libjpeg's "fancy" upsampling: three parts of the nearest sample, and one of the next."""
    a, b = array_at(near - 1, width // 2 + 2, np.uint8), array_at(far - 1, width // 2 + 2, np.uint8)
    pairs, four = array_at(out, width // 2, np.uint16), np.uint16(4)
    even, odd = np.uint16(4 * down), np.uint16(9 - down)
    for x in range(len(pairs)):
        middle = _times(np.uint16(3 * a[x + 1] + b[x + 1]), np.uint16(3))
        first = _shift(_add(_add(middle, even), np.uint16(3 * a[x] + b[x])), four)
        second = _shift(_add(_add(middle, odd), np.uint16(3 * a[x + 2] + b[x + 2])), four)
        pairs[x] = _add(first, _times(second, np.uint16(256)))


@kernel
def _to_rgb(luma: int, cb: int, cr: int, count: int, out: int, area: int) -> None:
    ys, bs = array_at(luma, count, np.uint8), array_at(cb, count, np.uint8)
    rs, red = array_at(cr, count, np.uint8), array_at(out, 2 * area + count, np.uint8)
    green, blue = red[area:], red[2 * area :]
    for x in range(count):
        y, b, r = np.int16(ys[x]), np.int32(bs[x] - 128), np.int32(rs[x] - 128)
        red[x], green[x] = _colour(y, b, 0, r, 91881), _colour(y, b, -22554, r, -46802)
        blue[x] = _colour(y, b, 116130, r, 0)


@kernel
def _colour(y: Any, b: Any, of_b: int, r: Any, of_r: int) -> Any:
    chroma = _add(_add(_times(b, np.int32(of_b)), _times(r, np.int32(of_r))), np.int32(1 << 15))
    return min(max(_add(y, np.int16(_shift(chroma, np.int32(16)))), np.int16(0)), np.int16(255))
