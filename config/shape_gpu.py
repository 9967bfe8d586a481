# The default model, wider and longer, for GPUs and a rig or a full data set. Not yet run on a GPU.
width = 48
size = 192
zoom = 1  # strips of 32 columns hold no more detail than a view of about this size
degree = 8
shapes = 200_000
batch_size = 256
lr = 2e-3
warmup_steps = 1000
max_steps = 60_000
eval_every = 5000
num_workers = 8
