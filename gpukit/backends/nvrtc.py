"""Compiles CUDA C, with no need for a driver.

CuPy's own compile path adds `-ftz=true`, which would flush Float32 subnormals.
"""

from cupy_backends.cuda.libs import nvrtc

from gpukit.errors import KernelError
from gpukit.shader.cuda import OPTIONS


def compile_source(source: str, architecture: int) -> bytes:
    """Machine code for a compute capability such as 90, or PTX for a card newer than NVRTC."""
    known = nvrtc.getSupportedArchs()
    is_newer = architecture > max(known)
    target = f"compute_{max(known)}" if is_newer else f"sm_{architecture}"
    program = nvrtc.createProgram(source, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, [f"-arch={target}", *OPTIONS])
        return bytes(nvrtc.getPTX(program) if is_newer else nvrtc.getCUBIN(program)) + b"\0"  # CuPy cuts it off
    except nvrtc.NVRTCError as error:
        raise KernelError(f"NVRTC refused a kernel: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
