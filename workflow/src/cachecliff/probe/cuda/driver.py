"""The CUDA driver and NVRTC, with errors as exceptions and everything acquired given back.

This has run against a test driver only, never on hardware.
"""

import ctypes
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from cuda.bindings import driver, nvrtc
from numpy.typing import NDArray

from cachecliff.errors import CachecliffError, InputError

KERNELS = (
    *("produce", "pollute", "consume", "sample", "spin"),
    *("pollute_shared", "pollute_evict_first", "scatter", "conflict"),
)
LINE_BYTES = 128
PAGE_BYTES = 2 * 2**20
# A timed load is preceded by one from its page's first line, so that line and its pair are never timed.
UNTIMED_LINES = 2
# What the test driver gives as its UUID. Its timings are made up, and this is how they stay labelled.
TEST_DRIVER_UUID = b"cachecliff-test!"
# 1,024 threads fit on every SM at once, so the whole grid moves through a buffer together, in order.
BLOCKS_PER_SM = 4
THREADS = 256

_SET_ASIDE = driver.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE
_NO_FALLBACK = "Run it on a GPU node, or use --device cpu to measure this CPU instead."


class DriverError(CachecliffError):
    """A driver call failed."""


@dataclass(frozen=True)
class Card:
    name: str
    uuid: str
    compute_capability: str
    l2_bytes: int
    multiprocessors: int
    max_set_aside_bytes: int
    max_window_bytes: int
    cuda_driver: str
    test_driver: bool


@dataclass(frozen=True)
class AccessWindow:
    address: int
    size_bytes: int
    hit_ratio: float


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(driver, name)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise DriverError(f"{name} failed with {status.name}")
    return results[0] if results else None


def _whole_pages(size: int) -> int:
    return -(-size // PAGE_BYTES) * PAGE_BYTES


def find_card() -> Card:
    """The first visible GPU. This creates no context."""
    try:
        _call("cuInit", 0)
        device = _call("cuDeviceGet", 0)
    except (RuntimeError, DriverError) as error:
        raise InputError(f"no usable NVIDIA GPU ({error}). {_NO_FALLBACK}") from error

    def attribute(name: str) -> int:
        key = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(_call("cuDeviceGetAttribute", key, device))

    supported = _call("cuDriverGetVersion")
    identity = bytes(_call("cuDeviceGetUuid", device).bytes)
    return Card(
        name=_call("cuDeviceGetName", 256, device).partition(b"\0")[0].decode(),
        uuid=str(uuid.UUID(bytes=identity)),
        compute_capability=f"{attribute('COMPUTE_CAPABILITY_MAJOR')}.{attribute('COMPUTE_CAPABILITY_MINOR')}",
        l2_bytes=attribute("L2_CACHE_SIZE"),
        multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
        max_set_aside_bytes=attribute("MAX_PERSISTING_L2_CACHE_SIZE"),
        max_window_bytes=attribute("MAX_ACCESS_POLICY_WINDOW_SIZE"),
        cuda_driver=f"{supported // 1000}.{supported % 1000 // 10}",
        test_driver=identity == TEST_DRIVER_UUID,
    )


def library_versions(card: Card) -> dict[str, str]:
    """The versions for the sidecar, having checked that the driver can load what this NVRTC builds."""
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except RuntimeError as error:
        raise InputError("NVRTC cannot be loaded. Run pip install nvidia-cuda-nvrtc.") from error
    if major > int(card.cuda_driver.partition(".")[0]):
        raise InputError(
            f"the driver supports CUDA {card.cuda_driver}, too old for NVRTC {major}.{minor}. Update it, "
            'or on a CUDA 12 driver run pip install "cuda-bindings==12.9.*" nvidia-cuda-nvrtc-cu12.'
        )
    return {"cuda-bindings": version("cuda-bindings"), "nvrtc": f"{major}.{minor}"}


def kernel_source() -> bytes:
    return files(__package__).joinpath("kernels.cu").read_bytes()


def compile_cubin(source: bytes, compute_capability: str) -> bytes:
    """Machine code rather than PTX, so that what runs is what the tests disassemble."""
    target = "sm_" + compute_capability.replace(".", "")
    _, program = nvrtc.nvrtcCreateProgram(source, b"kernels.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={target}".encode()])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            said = log.partition(b"\0")[0].decode().strip()
            raise CachecliffError(f"NVRTC cannot build the kernels for {target}: {status.name}. {said}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@contextmanager
def open_gpu(card: Card) -> Iterator["CudaDevice"]:
    with ExitStack() as undo:
        yield CudaDevice(card, undo)


class CudaDevice:
    """A context, the kernels and one stream, on which all work runs in order."""

    def __init__(self, card: Card, undo: ExitStack) -> None:
        self.card = card
        self._undo = undo
        cubin = compile_cubin(kernel_source(), card.compute_capability)
        device = _call("cuDeviceGet", 0)
        context = _call("cuDevicePrimaryCtxRetain", device)
        self._afterwards("cuDevicePrimaryCtxRelease", device)
        _call("cuCtxPushCurrent", context)
        self._afterwards("cuCtxPopCurrent")
        module = _call("cuModuleLoadData", cubin)
        self._afterwards("cuModuleUnload", module)
        self._kernels = {name: _call("cuModuleGetFunction", module, name.encode()) for name in KERNELS}
        self._stream = _call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        self._afterwards("cuStreamDestroy", self._stream)
        self._events = {}
        for name in ("gate", "start", "stop"):
            self._events[name] = _call("cuEventCreate", driver.CUevent_flags.CU_EVENT_DEFAULT.value)
            self._afterwards("cuEventDestroy", self._events[name])
        self._limit_changed = False

    def _afterwards(self, name: str, *arguments: Any) -> None:
        # The status is ignored: after a fault every call fails, and the first error is the one to report.
        self._undo.callback(getattr(driver, name), *arguments)

    def buffers(self, sizes: dict[str, int]) -> dict[str, int]:
        """The addresses of buffers of these sizes. Each starts on a page, and has been written."""
        spans = [_whole_pages(size) for size in sizes.values()]
        address = _call("cuMemAlloc", sum(spans) + PAGE_BYTES)
        self._afterwards("cuMemFree", address)
        self._afterwards("cuStreamSynchronize", self._stream)
        start = _whole_pages(int(address))
        self.launch("produce", start, sum(spans), 0)
        self.wait()
        return {name: start + sum(spans[:index]) for index, name in enumerate(sizes)}

    def try_set_aside(self, wanted: bool) -> tuple[int, int | None, str | None]:
        """Leave the limit at 0, which need not be the driver's default.

        Returns the most that is granted, what is granted for 0, and why the limit cannot be raised, if so.
        """
        most, granted = self.card.max_set_aside_bytes, 0
        if most == 0:
            return 0, 0, "the device has no L2 set-aside, as under MIG or before compute capability 8.0"
        try:
            self.demote_persisting_lines()
            granted = self.set_aside(most) if wanted else 0
            least = self.set_aside(0)
        except DriverError as error:
            # Once raised, a limit that will not come down would spoil the unprotected trials.
            if granted:
                raise
            return 0, None, f"the set-aside cannot be changed, as under MPS ({error})"
        return (
            granted,
            least,
            None if granted > least else "the driver ignores the set-aside limit, as under MPS",
        )

    def set_aside(self, size_bytes: int) -> int:
        """Ask for a set-aside and return what was granted. The stream must be idle."""
        before = _call("cuCtxGetLimit", _SET_ASIDE)
        if not self._limit_changed:
            # In reverse: finish the queued work, demote its lines, restore the limit. Registered first,
            # so that no signal can fall between the change and the promise to undo it.
            self._afterwards("cuCtxSetLimit", _SET_ASIDE, before)
            self._afterwards("cuCtxResetPersistingL2Cache")
            self._afterwards("cuStreamSynchronize", self._stream)
            self._limit_changed = True
        _call("cuCtxSetLimit", _SET_ASIDE, size_bytes)
        return int(_call("cuCtxGetLimit", _SET_ASIDE))

    def demote_persisting_lines(self) -> None:
        """Takes effect at once, not in stream order, so the stream must be idle."""
        _call("cuCtxResetPersistingL2Cache")

    def launch(self, kernel: str, *arguments: int, window: AccessWindow | None = None) -> None:
        one_thread = kernel in ("sample", "spin")
        config = driver.CUlaunchConfig()
        config.gridDimX = 1 if one_thread else BLOCKS_PER_SM * self.card.multiprocessors
        config.blockDimX = 1 if one_thread else THREADS
        config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
        config.sharedMemBytes = 0
        config.hStream = self._stream
        config.numAttrs = 0
        if window is not None:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
            policy = attribute.value.accessPolicyWindow
            policy.base_ptr = window.address
            policy.num_bytes = window.size_bytes
            policy.hitRatio = window.hit_ratio
            policy.hitProp = driver.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
            # The rest of the blob is then treated as in the unprotected arm, not evicted first.
            policy.missProp = driver.CUaccessProperty.CU_ACCESS_PROPERTY_NORMAL
            config.attrs = [attribute]
            config.numAttrs = 1
        parameters = arguments, (ctypes.c_ulonglong,) * len(arguments)
        _call("cuLaunchKernelEx", config, self._kernels[kernel], parameters, 0)

    def record(self, event: str) -> None:
        _call("cuEventRecord", self._events[event], self._stream)

    def reached(self, event: str) -> bool:
        return bool(driver.cuEventQuery(self._events[event])[0] == driver.CUresult.CUDA_SUCCESS)

    def wait(self) -> None:
        _call("cuStreamSynchronize", self._stream)

    def elapsed_ns(self) -> int:
        return round(1e6 * float(_call("cuEventElapsedTime", self._events["start"], self._events["stop"])))

    def upload(self, address: int, array: NDArray[Any]) -> None:
        _call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._stream)
        self.wait()

    def download(self, array: NDArray[Any], address: int) -> None:
        _call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._stream)
        self.wait()
