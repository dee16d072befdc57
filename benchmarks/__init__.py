"""Races gpukit against its peers, and checks every answer. Run it with `make bench`."""
