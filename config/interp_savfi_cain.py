# After interp_savfi.py: the published recipe for cain.
model = "cain"
loss = "l1"
