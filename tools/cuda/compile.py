"""Compiles every saved kernel with a real NVRTC for sm_90: compile.py LIBNVRTC SOURCES PASSED.

SOURCES is a folder that GANNET_DUMP_KERNELS filled. The file PASSED remembers which sources this library has compiled.
"""

import ctypes
import hashlib
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Starting a program costs more than a small kernel does, so many share one.
KERNELS_PER_PROGRAM = 40


def errors(nvrtc: ctypes.CDLL, sources: list[str]) -> str:
    """What NVRTC says against these kernels; nothing if it makes a cubin with each of them in it."""
    # A source's first line is `// nvrtc OPTION...`.
    options = [word.encode() for word in sources[0].partition("\n")[0].split()[2:]] + [b"--gpu-architecture=sm_90"]
    text = "".join(f"namespace n{at} {{\n{source.replace(' gannet_', f' gannet_{at}_')}}}\n" for at, source in enumerate(sources))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text.encode(), b"kernels.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    result = "ProgramLog" if status else "CUBIN"
    nvrtc[f"nvrtcGet{result}Size"](program, ctypes.byref(size))
    content = ctypes.create_string_buffer(size.value + 1)
    nvrtc[f"nvrtcGet{result}"](program, content)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if status:
        return f"status {status}: {content.value.decode()}"
    image = content.raw
    return "" if all(f"gannet_{at}_".encode() in image for at in range(len(sources))) else "a kernel is not in the cubin"


def main() -> int:
    library, folder, record = sys.argv[1:]
    nvrtc, passed = ctypes.CDLL(library), Path(record)
    sources = {path: path.read_text() for path in sorted(Path(folder).glob("*.cu"))}
    digests = {path: hashlib.sha256(source.encode()).hexdigest() for path, source in sources.items()}
    known = set(passed.read_text().split()) if passed.exists() else set()
    new = [path for path in sources if digests[path] not in known]
    batches = [new[start : start + KERNELS_PER_PROGRAM] for start in range(0, len(new), KERNELS_PER_PROGRAM)]

    def check(batch: list[Path]) -> bool:
        if together := errors(nvrtc, [sources[path] for path in batch]):
            alone = [f"{path.name}: {said}" for path in batch if (said := errors(nvrtc, [sources[path]]))]
            print("\n".join(alone) or together, file=sys.stderr)
            return False
        with passed.open("a") as file:
            file.write("".join(f"{digests[path]}\n" for path in batch))
        return True

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, batches)).count(False)
    outcome = "not all compile" if failures or not sources else "all compile"
    print(f"{len(sources)} kernels, {len(new)} of them new to {Path(library).name}: {outcome} for sm_90")
    return int(outcome != "all compile")


if __name__ == "__main__":
    sys.exit(main())
