# The matcher, wider and longer, for GPUs and all of COCO. Not yet run on a GPU.
width = 64
batch_size = 64
lr = 2e-3
warmup_steps = 500
max_steps = 90_000
eval_every = 3600
val_pairs = 2304
num_workers = 8
