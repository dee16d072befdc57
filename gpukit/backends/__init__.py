"""Devices that run kernels, their memory, and the transfers to and from them."""
