"""The probe: experiments on a CPU's or a GPU's L2, each of which can be sealed before it runs.

Importing this needs only the standard library. Measuring needs NumPy and the device's own back end.
"""
