"""Compiles the CUDA kernels at run time and launches them, through ctypes alone.

A `Program` (`program.py`) is one kernel in one configuration. `compiler.py` turns it into a cubin with NVRTC
(`discovery.py`, `nvrtc.py`, `sources.py`), keeps it on disk (`cache.py`) and dumps it on request (`dump.py`).

A `Launch` (`launch.py`) adds a grid and the parameter struct (`structs.py`). `devices.py` loads its cubin through the
CUDA driver API (`driver.py`), and `launcher.py` fills in each call's pointers and launches it.
"""
