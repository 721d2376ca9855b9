"""The system calls that a sandboxed program may not make, as a filter for bubblewrap.

With no way to start a process, or to hold memory outside its address space, one rlimit bounds a program.
RLIMIT_NPROC alone would not do: it does not apply to root, as whom containers usually train.
"""

import errno
import platform
import struct

from pepo_rl.errors import UserError

_MACHINES = ("x86_64", "aarch64")
_AUDIT_ARCH = (0xC000003E, 0xC00000B7)
_CLONE = (56, 220)
_CLONE3 = 435
_DENIED = {
    "fork": (57, None),
    "vfork": (58, None),
    "unshare": (272, 97),
    "ptrace": (101, 117),
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    "io_uring_setup": (425, 425),
    "bpf": (321, 280),
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    "setpriority": (141, 140),  # a program that starves itself would stop its own clock
    "sched_setscheduler": (144, 119),
    "sched_setattr": (314, 274),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_BITS, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_NUMBER_AT, _ARCH_AT, _FIRST_ARGUMENT_AT = 0, 4, 16
_X32_CALLS, _CLONE_THREAD = 0x40000000, 0x10000


def compiled_filter() -> bytes:
    if platform.machine() not in _MACHINES:
        raise UserError(f"the sandbox supports {' and '.join(_MACHINES)}, not {platform.machine()}")
    machine = _MACHINES.index(platform.machine())
    # Each instruction is: operation, how many to skip if true, how many if false, operand.
    deny, allow = (_RETURN, 0, 0, _FAIL | errno.EPERM), (_RETURN, 0, 0, _ALLOW)
    program = [(_LOAD, 0, 0, _ARCH_AT), (_IF_EQUAL, 1, 0, _AUDIT_ARCH[machine]), deny]
    program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_AT_LEAST, 0, 1, _X32_CALLS), deny]
    for numbers in _DENIED.values():
        if (number := numbers[machine]) is not None:
            program += [(_IF_EQUAL, 0, 1, number), deny]
    # A filter cannot read clone3's flags. Told that it does not exist, libc falls back on clone.
    program += [(_IF_EQUAL, 0, 1, _CLONE3), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    program += [(_IF_EQUAL, 1, 0, _CLONE[machine]), allow]
    program += [(_LOAD, 0, 0, _FIRST_ARGUMENT_AT), (_IF_BITS, 1, 0, _CLONE_THREAD), deny, allow]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in program)
