"""Builds the stand-ins for the PyTorch that this Python has, and prints the variables that a job needs.

    export $(python build.py CACHE_FOLDER)

Each folder beside this file becomes one library. A build is kept under a digest of its sources and of the
installed PyTorch, so a second call only prints.
"""

from __future__ import annotations

import fcntl
import hashlib
import re
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
PACKAGES = Path(sysconfig.get_path("purelib"))

# By folder: the soname, and which of the names that PyTorch imports are that library's.
LIBRARIES = {
    "cudart": ("libcudart.so.13", r"(__)?cuda[A-Z]"),
    "cublas": ("libcublas.so.13", r"cublas(?!Lt)[A-Z]"),
    "cublasLt": ("libcublasLt.so.13", r"cublasLt"),
    "cudnn": ("libcudnn.so.9", r"cudnn[A-Z]"),
    "nccl": ("libnccl.so.2", r"nccl[A-Z]"),
}

# An error code would let PyTorch fall back on something else, and the test would pass on the wrong job.
STUB = 'void {0}(void) {{ fputs("The CUDA stand-ins lack {0}\\n", stderr); abort(); }}\n'


def run(*command: object, folder: Path) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def symbols(*arguments: object, folder: Path) -> set[str]:
    lines = run("nm", "--format=just-symbols", *arguments, folder=folder).split()
    return {line.partition("@")[0] for line in lines}


def compile_part(part: str, out: Path) -> str:
    """Compiles a folder's files as one unit, which is several times as fast."""
    unit = "".join(f'#include "{source}"\n' for source in sorted((SOURCES / part).glob("*.cpp")))
    (out / f"{part}.cpp").write_text(unit)
    headers = [f"-isystem{PACKAGES}/nvidia/{package}/include" for package in ("cu13", "nccl")]
    run("c++", "-std=gnu++17", "-O1", "-fPIC", "-Wall", *headers, "-c", f"{part}.cpp", folder=out)
    return f"{part}.o"


def build_library(part: str, imported: set[str], out: Path) -> None:
    soname, own_names = LIBRARIES[part]
    compiled = compile_part(part, out)
    defined = symbols("--defined-only", "--extern-only", compiled, folder=out)
    names = sorted(name for name in defined | imported if re.match(own_names, name))
    stubs = "".join(STUB.format(name) for name in names if name not in defined)
    (out / "stubs.c").write_text(f"#include <stdio.h>\n#include <stdlib.h>\n{stubs}")
    run("cc", "-fPIC", "-c", "stubs.c", folder=out)
    # NVIDIA's symbols have the soname as their version.
    (out / "exports").write_text(f"{soname} {{ global: standIn*; {'; '.join(names)}; local: *; }};")
    options = f"-Wl,-soname,{soname},--version-script,exports,-Bsymbolic,-rpath,$ORIGIN"
    runtime = [] if part == "cudart" else [LIBRARIES["cudart"][0]]
    run("c++", "-shared", "-o", soname, compiled, "stubs.o", options, *runtime, folder=out)


def build(out: Path) -> None:
    imported = symbols("--dynamic", "--undefined-only", *PACKAGES.glob("torch/lib/*.so"), folder=out)
    for part in LIBRARIES:
        build_library(part, imported, out)
    # PyTorch's RPATH names NVIDIA's libraries, but one that is loaded already wins. As dependencies of a
    # preloaded library, ours are loaded first and still come after stepscope's hooks in symbol look-ups.
    options = "-Wl,--no-as-needed,-rpath,$ORIGIN"
    sonames = [soname for soname, _ in LIBRARIES.values()]
    run("c++", "-shared", "-o", "preload.so", compile_part("preload", out), options, *sonames, folder=out)


def digest() -> str:
    sources = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".cpp", ".h", ".py"))
    inputs = [*sources, PACKAGES / "torch/version.py"]
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in inputs)).hexdigest()[:16]


def built_in(cache: Path) -> Path:
    cache.mkdir(parents=True, exist_ok=True)
    built = cache / digest()
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not built.exists():
            with tempfile.TemporaryDirectory(dir=cache) as scratch:
                out = Path(scratch, "out")
                out.mkdir()
                build(out)
                out.rename(built)
    return built


def main() -> None:
    variables = {
        "LD_PRELOAD": built_in(Path(sys.argv[1]).resolve()) / "preload.so",
        # Large tensors hold nothing, and moving them would take the host longer than it takes a GPU.
        "STEPSCOPE_SIM_MOVE_BYTES": 1 << 20,
        # The stand-in for cuDNN has no graph API.
        "TORCH_CUDNN_V8_API_DISABLED": 1,
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": 1,
    }
    print("\n".join(f"{name}={value}" for name, value in variables.items()))


if __name__ == "__main__":
    main()
