"""The errors that gpukit raises. Bad arguments raise `ValueError` or `TypeError` instead."""


class GpukitError(Exception):
    """Base of every gpukit error."""


class UnsupportedError(GpukitError):
    """The device cannot run this, and strict mode or a forced strategy rules out another way."""


class NoDeviceError(GpukitError):
    """The backend that was asked for is missing, or its device was lost. The message says what to do."""


class DeviceMemoryError(GpukitError):
    """The device has no room for an allocation."""


class TransferError(GpukitError):
    """A copy between host and device failed or is forbidden."""


class KernelError(GpukitError):
    """A kernel is invalid, failed to compile, or faulted on the simulator."""
