# After interp_savfi.py: the published recipe for superslomo. Its loss downloads VGG-16 (553 MB).
model = "superslomo"
loss = "superslomo"
rates = "fixed"
