# The published method (Shentu et al., 2024), cut down for a CPU. Add --model=direct for the regression to compare with.
# It learns from --data, or else from renderings of the MoSS rig in one look, of which it is told only the curve.
model = "mossnet"
simulator = "grey"
passes = 0
width = 8
vote_stride = 2
degree = 4
size = 48
loss = "mse"
batch_size = 16
lr = 3e-3
betas = (0.95, 0.999)
schedule = "one_cycle"
weight_decay = 5e-5
grad_clip = 1  # the paper has none, but a short run does not recover from the wild first fits
max_steps = 5000
