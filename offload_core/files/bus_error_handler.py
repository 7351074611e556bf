"""The SIGBUS handler of `bus_errors.py`, as machine code.

A handler in Python would need the GIL. It would wait for ever when one of torch's worker threads faults while the
thread that holds the GIL waits for that worker, as in `copy.deepcopy(tensor)`. Users have no C compiler, so here is
this function, assembled by GNU as:

    void handle(int number, siginfo_t *info, void *context) {
        for (Range *range = ranges->next; range; range = range->next)
            if (info->si_addr - range->start < range->nbytes) {
                range->has_faulted = true;
                mmap(range->start, range->nbytes, PROT_READ, flags, -1, 0);  // Zeros take the file's place.
                return;
            }
        if (earlier != SIG_DFL && earlier != SIG_IGN)
            return earlier(number, info, context);
        signal(number, SIG_DFL);
        raise(number);
    }
"""

import ctypes

from ...system.native_calls import assembled

_X86_64 = """
    488b05c9ffffff |        mov rax, [rip + si_addr]
    488b0406       |        mov rax, [rsi + rax]
    488b0db6ffffff |        mov rcx, [rip + ranges]
    488b09         | next:  mov rcx, [rcx]
    e331           |        jrcxz other
    4989c0         |        mov r8, rax
    4c2b4108       |        sub r8, [rcx + 8]
    4c3b4110       |        cmp r8, [rcx + 16]
    73ee           |        jae next
    c6411801       |        mov byte ptr [rcx + 24], 1
    488b7908       |        mov rdi, [rcx + 8]
    488b7110       |        mov rsi, [rcx + 16]
    ba01000000     |        mov edx, 1
    8b0d9dffffff   |        mov ecx, [rip + flags]
    4183c8ff       |        or r8d, -1
    4531c9         |        xor r9d, r9d
    ff2598ffffff   |        jmp [rip + mmap]
    488b0599ffffff | other: mov rax, [rip + earlier]
    4883f801       |        cmp rax, 1
    7602           |        jbe die
    ffe0           |        jmp rax
    57             | die:   push rdi
    31f6           |        xor esi, esi
    ff1590ffffff   |        call [rip + signal]
    5f             |        pop rdi
    ff2591ffffff   |        jmp [rip + raise]
"""
_ARM64 = """
    89feff58 |        ldr x9, si_addr
    296869f8 |        ldr x9, [x1, x9]
    0afeff58 |        ldr x10, ranges
    4a0140f9 | next:  ldr x10, [x10]
    ca0100b4 |        cbz x10, other
    4bb140a9 |        ldp x11, x12, [x10, #8]
    2d010bcb |        sub x13, x9, x11
    bf010ceb |        cmp x13, x12
    62ffff54 |        b.hs next
    4c0d00f9 |        str x12, [x10, #24]
    e0030baa |        mov x0, x11
    e1030caa |        mov x1, x12
    220080d2 |        mov x2, #1
    23fdff58 |        ldr x3, flags
    04008092 |        mov x4, #-1
    050080d2 |        mov x5, #0
    10fdff58 |        ldr x16, mmap
    00021fd6 |        br x16
    10fdff58 | other: ldr x16, earlier
    1f0600f1 |        cmp x16, #1
    49000054 |        b.ls die
    00021fd6 |        br x16
    e07bbfa9 | die:   stp x0, x30, [sp, #-16]!
    010080d2 |        mov x1, #0
    90fcff58 |        ldr x16, signal
    00023fd6 |        blr x16
    e07bc1a8 |        ldp x0, x30, [sp], #16
    70fcff58 |        ldr x16, raise
    00021fd6 |        br x16
"""
_LISTINGS = {"x86_64": _X86_64, "aarch64": _ARM64, "arm64": _ARM64}


class Range(ctypes.Structure):
    """The addresses of one map, in a linked list."""

    _fields_ = tuple((name, ctypes.c_uint64) for name in ("next", "start", "nbytes", "has_faulted"))


class Constants(ctypes.Structure):
    """They lie just before the code. `si_addr` is that field's offset in `siginfo_t`."""

    _fields_ = tuple(
        (name, ctypes.c_uint64) for name in ("ranges", "si_addr", "flags", "mmap", "earlier", "signal", "raise_")
    )


def machine_code(processor: str) -> bytes:
    """Empty for a processor that has none."""
    return assembled(_LISTINGS.get(processor, ""))
