# After interp_savfi.py: the published recipe for superslomo, with L1 in place of its own loss.
model = "superslomo"
loss = "l1"
rates = "fixed"
