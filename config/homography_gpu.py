# The matcher, wider and longer, for GPUs and all of COCO. Not yet run on a GPU.
model = "turning_matcher"
width = 64
hard = 0.5
repaint = 0.6
match_weight = 100
batch_size = 64
lr = 2e-3
weight_decay = 0.05
warmup_steps = 500
max_steps = 90_000
eval_every = 3600
val_pairs = 2304
num_workers = 8
