# The default model, wider and longer, for GPUs and Vimeo septuplets. Not yet run on a GPU.
width = 64
size = 256
any_t_share = 0.3
batch_size = 32
lr = 5e-4
warmup_steps = 500
max_steps = 150_000
eval_every = 10_000
num_workers = 8
