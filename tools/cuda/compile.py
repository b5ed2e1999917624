"""Compiles every saved kernel with a real NVRTC: compile.py LIBNVRTC ARCHITECTURE NVDISASM SOURCES PASSED.

SOURCES is a folder that GANNET_DUMP_KERNELS filled. The file PASSED remembers which sources have passed so.
The kernels that are written for tensor cores or for accesses of 16 bytes are also disassembled, to see that they use them.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# Starting a program costs more than a small kernel does, so many share one.
KERNELS_PER_PROGRAM = 40
# What a source has, and the machine instruction that must come of it.
INSTRUCTIONS = {
    "m16n8k16.row.col.f32.f16": r"HMMA\.16816\.F32 ",
    "m16n8k16.row.col.f32.bf16": r"HMMA\.16816\.F32\.BF16",
    "m16n8k8.row.col.f32.tf32": r"HMMA\.1688\.F32\.TF32",
    "ldmatrix": r"LDSM",
    "cp.async.cg": r"LDGSTS\.E\.BYPASS\.128",
    "*(const words<4>*)": r"LDG\.E\.128",
    "*(words<4>*)": r"STG\.E\.128",
}


class Refused(Exception):
    pass


def cubin(nvrtc: ctypes.CDLL, sources: list[str], architecture: str) -> bytes:
    """One image of all these kernels, whose names get their numbers."""
    # A source's first line is `// nvrtc OPTION...`.
    options = [word.encode() for word in [*sources[0].partition("\n")[0].split()[2:], f"--gpu-architecture={architecture}"]]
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
        raise Refused(f"status {status}: {content.value.decode()}")
    image = content.raw[:-1]
    if not all(f"gannet_{at}_".encode() in image for at in range(len(sources))):
        raise Refused("a kernel is not in the cubin")
    return image


def wanted_instructions(source: str) -> list[str]:
    return [instruction for sign, instruction in INSTRUCTIONS.items() if sign in source]


def disassembled(nvdisasm: str, image: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(image)
        file.flush()
        return subprocess.run([nvdisasm, "--print-code", file.name], capture_output=True, text=True, check=True).stdout


def objection(nvrtc: ctypes.CDLL, architecture: str, nvdisasm: str, sources: list[str]) -> str:
    """What is wrong with these kernels, or nothing. One that must have certain instructions comes alone."""
    wanted = wanted_instructions(sources[0])
    try:
        image = cubin(nvrtc, sources, architecture)
    except Refused as refusal:
        return str(refusal)
    code = disassembled(nvdisasm, image) if wanted else ""
    missing = [instruction for instruction in wanted if not re.search(instruction, code)]
    return f"its code has no {', '.join(missing)}" if missing else ""


def load_nvrtc(library: Path) -> ctypes.CDLL:
    # NVRTC 13.0 finds its builtins only if they are loaded already.
    for builtins in library.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(library))


def main() -> int:
    library, architecture, nvdisasm, folder, record = sys.argv[1:]
    nvrtc, passed = load_nvrtc(Path(library)), Path(record)
    sources = {path: path.read_text() for path in sorted(Path(folder).glob("*.cu"))}
    digests = {path: hashlib.sha256(source.encode()).hexdigest() for path, source in sources.items()}
    known = set(passed.read_text().split()) if passed.exists() else set()
    new = [path for path in sources if digests[path] not in known]
    plain = [path for path in new if not wanted_instructions(sources[path])]
    batches = [[path] for path in new if wanted_instructions(sources[path])]
    batches += [plain[start : start + KERNELS_PER_PROGRAM] for start in range(0, len(plain), KERNELS_PER_PROGRAM)]

    def check(batch: list[Path]) -> bool:
        if together := objection(nvrtc, architecture, nvdisasm, [sources[path] for path in batch]):
            alone = [f"{path.name}: {said}" for path in batch if (said := objection(nvrtc, architecture, nvdisasm, [sources[path]]))]
            print("\n".join(alone) or together, file=sys.stderr)
            return False
        with passed.open("a") as file:
            file.write("".join(f"{digests[path]}\n" for path in batch))
        return True

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        failures = list(pool.map(check, batches)).count(False)
    on_tensor_cores = sum("mma.sync" in source for source in sources.values())
    outcome = "not all pass" if failures or not on_tensor_cores else "all pass"
    counts = f"{len(sources)} kernels, {on_tensor_cores} of them for tensor cores and {len(new)} new"
    print(f"{Path(library).name} for {architecture}: {counts}: {outcome}")
    return int(outcome != "all pass")


if __name__ == "__main__":
    sys.exit(main())
