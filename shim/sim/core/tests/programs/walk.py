"""Prints the kind of each record that a CUPTI finds in the buffer on standard input."""

import ctypes
import sys

next_record = ctypes.CDLL(sys.argv[1]).cuptiActivityGetNextRecord
data = sys.stdin.buffer.read()
buffer, record = ctypes.create_string_buffer(data), ctypes.POINTER(ctypes.c_uint32)()
while next_record(buffer, ctypes.c_size_t(len(data)), ctypes.byref(record)) == 0:
    print(record[0], end=" ")
