"""The C library's allocator, which decides how many page faults a call pays for."""

import ctypes


def keep_pages() -> None:
    """Has glibc keep freed memory, as MALLOC_MMAP_MAX_=0 and an endless trim threshold would."""
    mallopt, mmap_max, trim_threshold = ctypes.CDLL(None).mallopt, -4, -1
    mallopt(mmap_max, 0)
    mallopt(trim_threshold, -1)
