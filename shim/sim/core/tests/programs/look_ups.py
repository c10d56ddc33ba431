"""Prints the symbol that a driver answers with, for each function in a header and each version and flag."""

import ctypes
import re
import sys


class Symbol(ctypes.Structure):
    _fields_ = [(name, ctypes.c_char_p) for name in ("file", "base", "name", "address")]


driver, process = ctypes.CDLL(sys.argv[1]), ctypes.CDLL(None)
names = sorted(set(re.findall(r"PFN_(cu\w+?)_v\d{4}", sys.stdin.read())))
for name in names:
    for version in (11030, 11040, 11080, 12000, 12030, 12050, 12080, 13000, 13010, 13020):
        for flags in (0, 1, 2):
            address, symbol = ctypes.c_void_p(), Symbol()
            arguments = name.encode(), ctypes.byref(address), version, ctypes.c_uint64(flags), None
            assert driver.cuGetProcAddress_v2(*arguments) == 0
            named = address and process.dladdr(address, ctypes.byref(symbol)) and symbol.name
            print(name, version, flags, named.decode() if named else "-")
