# Meta-training of the default model. Use with --data=FOLDER and --init_from=the last.pt of interp_cpu.py.
whole_frames = True
any_t_share = 0
inner_steps = 1
inner_rule = "adam"
inner_lr = 1.5e-3
rates = "meta_sgd"
support_size = 512
lr = 2e-4
max_steps = 150
