"""Rice and PLIO, each decoding one tile to int32 without trusting a byte of it."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..core.jit import array_at, byteswap, kernel, leading_zeros, load_word
from ..core.syscalls import Bytes

PADDING = 16  # bytes that must be readable after a stream

Words = NDArray[np.int32]
u64 = np.uint64
i64: Callable[[Any], int] = np.int64  # type: ignore[assignment]  # a kernel's int


@kernel
def big_endian(address: int, width: int) -> int:
    """The signed integer of up to 8 bytes at an address."""
    data = array_at(address, width, np.uint8)
    value = i64(np.int8(data[0]))
    for k in range(1, width):
        value = value << 8 | data[k]
    return value


@kernel
def window(data: Bytes, bit: int) -> np.uint64:
    """The bits from a position on, highest first. At least 57 of the 64 are real."""
    return byteswap(load_word(data, bit >> 3)) << u64(bit & 7)


@kernel
def _difference(code: int) -> int:
    return (code >> 1) ^ -(code & 1)


@kernel
def decode_rice(data: Bytes, bytepix: int, blocksize: int, out: Words) -> int:
    """Fill ``out``, whose low ``bytepix`` bytes count. Returns the bytes used, or -1."""
    limit, width = 8 * (len(data) - PADDING), 8 * bytepix
    code_bits, escape = (3, 6) if bytepix == 1 else (4, 14) if bytepix == 2 else (5, 25)
    value, bit = i64(window(data, 0) >> u64(64 - width)), width
    for start in range(0, len(out), blocksize):
        if bit > limit:
            return -1
        i, stop = start, min(start + blocksize, len(out))
        k, bit = i64(window(data, bit) >> u64(64 - code_bits)) - 1, bit + code_bits
        if k > escape:
            return -1
        if k < 0:
            for j in range(start, stop):
                out[u64(j)] = value
            continue
        while i < stop:
            # Four codes from one window. If they turn out not to fit, one is decoded with care.
            while i + 4 <= stop and k <= 11 and k < escape and bit <= limit:
                bits, used, guess = window(data, bit), 0, value
                for j in range(4):
                    zeros = i64(leading_zeros(bits))
                    length = zeros + (k + 1)
                    guess += _difference(i64(bits >> u64(-length & 63)) + (zeros - 1 << k))
                    out[u64(i + j)] = guess
                    bits, used = bits << u64(length & 63), used + length
                if used > 57:
                    break
                value, bit, i = guess, bit + used, i + 4
            if i == stop:
                break
            high, low_bits = 0, width if k == escape else k
            while k != escape and bit <= limit:
                zeros = min(i64(leading_zeros(window(data, bit))), 56)
                high, bit = high + zeros, bit + zeros
                if zeros < 56:
                    bit += 1
                    break
            if bit > limit:
                return -1
            low = i64(window(data, bit) >> u64(1) >> u64(63 - low_bits))
            value += _difference((high << k | low) & 0xFFFFFFFF)
            out[u64(i)], i, bit = value, i + 1, bit + low_bits
    return (bit + 7) >> 3 if bit <= limit else -1


@kernel
def _short(data: Bytes, index: int) -> int:
    return i64(np.int8(data[2 * index])) << 8 | data[2 * index + 1]


@kernel
def decode_plio(data: Bytes, out: Words) -> bool:
    """Fill ``out`` from a list of big-endian instructions. False if they are damaged."""
    if len(data) < 6 or (_short(data, 2) <= 0 and len(data) < 10):
        return False
    at, length = 3, _short(data, 2)
    if length <= 0:
        at, length = _short(data, 1), _short(data, 3) + (_short(data, 4) << 15)
    if at < 0 or not 0 <= length <= len(data) // 2:
        return False
    out[:] = 0
    value, done = 1, 0
    while at < length and done < len(out):
        operation, argument = _short(data, at) >> 12, _short(data, at) & 4095
        at, run = at + 1, 0
        if operation < 0 or (operation == 1 and at == length):
            return False
        if operation == 0:
            done += argument
        elif operation == 1:
            value, at = argument + (_short(data, at) << 12), at + 1
        elif operation == 4:
            run = argument
        elif operation == 5:
            done, run = done + max(argument - 1, 0), min(argument, 1)
        else:
            value, run = value + (-argument if operation & 1 else argument), operation >> 2
        for i in range(done, min(done + run, len(out))):
            out[i] = value
        done += run
    return True
