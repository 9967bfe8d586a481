# The default model, wider and longer, for GPUs and a full data set. Not yet run on a GPU.
width = 48
size = 192
degree = 8
batch_size = 256
lr = 2e-3
warmup_steps = 1000
max_steps = 60_000
eval_every = 5000
num_workers = 8
