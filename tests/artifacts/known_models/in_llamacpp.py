"""Prints the architectures that a build of libllama has."""

import ctypes
import itertools
import sys

if __name__ == "__main__":
    name_of = ctypes.CDLL(sys.argv[1])["_Z13llm_arch_name8llm_arch"]
    name_of.restype = ctypes.c_char_p
    names = (name_of(number).decode() for number in itertools.count())
    print(*sorted(itertools.takewhile(lambda name: "unknown" not in name, names)))
