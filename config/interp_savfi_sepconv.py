# After interp_savfi.py: the published recipe for sepconv.
model = "sepconv"
loss = "l1"
optimizer = "adamax"
inner_rule = "adamax"
betas = (0.9, 0.999)
inner_steps = 3
batch_size = 3
max_steps = 50 * 5000
