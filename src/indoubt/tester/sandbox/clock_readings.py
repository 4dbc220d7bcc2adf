"""Shifts the time that another process reads, on x86-64.

A process reads the clock through a few functions that the kernel maps into it: the vDSO. In the process's own copy,
each is made to jump to code that asks the kernel and adds an offset. Trapping the readings instead would need no
machine code, but Node makes thousands of them as it starts.
"""

import ctypes
import functools
import os
import struct
from typing import NamedTuple

_VDSO_ENTRY = 33  # in a process's auxiliary vector
_SECTION_TABLE = struct.Struct("40xQ10xHH")  # in an ELF header: where it begins, the size of an entry, and how many
_READERS = ("clock_gettime", "gettimeofday", "time")
_ROOM_BYTES = 96  # for each


class _Layout(NamedTuple):
    """Places in the vDSO, which is the same in every process."""

    readers: dict[str, int]
    spare: int  # its table of sections, which nothing reads at run time


def can_shift_readings() -> bool:
    return _find_layout() is not None


def shift_readings(pid: int, seconds: float) -> None:
    """None of its threads may be running. A fork keeps the shift, and a new program does not. Raises OSError."""
    layout, start = _find_layout(), _find_vdso(pid)
    assert layout is not None
    with open(f"/proc/{pid}/mem", "wb", buffering=0) as memory:
        for number, (name, code) in enumerate(zip(_READERS, _write_readers(seconds), strict=True)):
            place, reader = layout.spare + number * _ROOM_BYTES, layout.readers[name]
            os.pwrite(memory.fileno(), code, start + place)
            os.pwrite(memory.fileno(), struct.pack("<Bi", 0xE9, place - reader - 5), start + reader)  # jmp


def _write_readers(seconds: float) -> tuple[bytes, bytes, bytes]:
    clock_gettime = _add_to_pair(seconds, 10**9)
    clock_gettime = _only_if("85ff", "78", clock_gettime)  # test edi, edi; js: not the CPU clock of another process
    clock_gettime = _only_if("8d4ffe 83f901", "76", clock_gettime)  # lea ecx, [rdi-2]; cmp ecx, 1; jbe: nor its own
    gettimeofday = bytes.fromhex("4889fe") + _add_to_pair(seconds, 10**6)  # mov rsi, rdi
    gettimeofday = _only_if("4885ff", "74", gettimeofday)  # test rdi, rdi; jz
    time = struct.pack("<2si", bytes.fromhex("4805"), int(seconds))  # add rax, seconds
    time += _only_if("4885ff", "74", bytes.fromhex("488907"))  # test rdi, rdi; jz; mov [rdi], rax
    return (
        _after_call(228, _only_if("85c0", "75", clock_gettime)),  # test eax, eax; jnz
        _after_call(96, _only_if("85c0", "75", gettimeofday)),
        _after_call(201, time),
    )


def _add_to_pair(seconds: float, parts_per_second: int) -> bytes:
    """To the seconds and their parts that rsi points to."""
    return b"".join([
        struct.pack("<2sq", bytes.fromhex("48b8"), round(seconds * parts_per_second)),  # mov rax, offset
        bytes.fromhex("48034608 31d2"),  # add rax, [rsi+8]; xor edx, edx
        struct.pack("<BI", 0xB9, parts_per_second),  # mov ecx, parts_per_second
        bytes.fromhex("48f7f1 480106 48895608 31c0"),  # div rcx; add [rsi], rax; mov [rsi+8], rdx; xor eax, eax
    ])  # fmt: skip


def _only_if(test: str, jump_past: str, code: bytes) -> bytes:
    return bytes.fromhex(test + jump_past) + bytes([len(code)]) + code


def _after_call(number: int, code: bytes) -> bytes:
    return struct.pack("<BI2s", 0xB8, number, bytes.fromhex("0f05")) + code + b"\xc3"  # mov eax, number; syscall; ret


@functools.cache
def _find_layout() -> _Layout | None:
    if os.uname().machine != "x86_64":
        return None
    try:
        vdso, start = ctypes.CDLL("linux-vdso.so.1"), _find_vdso(os.getpid())
        places = {name: ctypes.cast(vdso[f"__vdso_{name}"], ctypes.c_void_p).value or 0 for name in _READERS}
    except OSError, AttributeError:
        return None
    table, entry_bytes, entries = _SECTION_TABLE.unpack(ctypes.string_at(start, _SECTION_TABLE.size))
    if entry_bytes * entries < len(_READERS) * _ROOM_BYTES:
        return None
    return _Layout({name: place - start for name, place in places.items()}, table)


def _find_vdso(pid: int) -> int:
    with open(f"/proc/{pid}/auxv", "rb") as vector:
        entries: dict[int, int] = dict(struct.iter_unpack("QQ", vector.read()))
    if _VDSO_ENTRY not in entries:
        raise ProcessLookupError
    return entries[_VDSO_ENTRY]
