"""Python runs this in each process that a test starts. Collecting garbage is a quarter of such a short life."""

import atexit
import gc

gc.set_threshold(100_000)  # importing torch makes a million objects, and hardly any are garbage
atexit.register(gc.freeze)
