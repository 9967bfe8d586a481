# After interp_savfi.py: the published recipe for rrin, with one inner step (it was released with none).
model = "rrin"
loss = "l1"
rates = "fixed"
