# Meta-training of the default model. Use with --data=FOLDER and --init_from=the last.pt of interp_cpu.py.
whole_frames = True
any_t_share = 0
size = 256
inner_steps = 1
inner_lr = 7e-4
rates = "per_tensor"
rates_lr = 0.1
support_size = 512
batch_size = 4
lr = 5e-4
warmup_steps = 10
max_steps = 150
