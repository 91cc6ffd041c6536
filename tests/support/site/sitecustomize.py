"""Gives each Python process of the tests the garbage collector's settings of `lmkiln`, which shorten its imports."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
