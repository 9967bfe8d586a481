# The default model, wider and longer, for GPUs and a full data set such as iHarmony4. Not yet run on a GPU.
width = 256
size = 256
real_share = 0.5
invented_share = 0.1
batch_size = 256
lr = 1e-3
warmup_steps = 500
max_steps = 100_000
eval_every = 10_000
num_workers = 8
