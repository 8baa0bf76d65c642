"""libconvoy, as its headers declare it. Every call lets go of the interpreter's lock."""

from pathlib import Path
from typing import Any

import cffi

ffi: Any = cffi.FFI()
ffi.cdef(Path(__file__).with_name("api.h").read_text())
lib: Any = ffi.dlopen(str(Path(__file__).with_name("libconvoy.so")))
