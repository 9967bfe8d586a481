# After interp_savfi.py: the published recipe for dain.
model = "dain"
loss = "charbonnier"
optimizer = "adamax"
inner_rule = "adamax"
betas = (0.9, 0.999)
batch_size = 6
max_steps = 60 * 3000
eval_every = 3000
