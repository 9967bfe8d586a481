# The published meta-training recipe (Choi et al., 2020), for voxelflow. Add interp_savfi_<backbone>.py for another.
# It starts from a plainly trained backbone of the same width: use with --data=vimeo_septuplet --init_from=CHECKPOINT.
model = "voxelflow"
width = 32
loss = "mse"
size = 256
any_t_share = 0
inner_steps = 1
inner_lr = 1e-5
inner_rule = "adam"
rates = "meta_sgd"
rates_lr = 1.0
support_size = 448
batch_size = 8
lr = 1e-5
betas = (0.9, 0.99)
schedule = "plateau"
warmup_steps = 0
grad_clip = 0
max_steps = 60 * 5000
eval_every = 5000
num_workers = 8
