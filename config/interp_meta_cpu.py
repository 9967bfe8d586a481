# Meta-training of the default model. Use with --data=FOLDER and --init_from=the last.pt of interp_cpu.py.
whole_frames = True
any_t_share = 0
inner_steps = 1
inner_rule = "sgd"
inner_lr = 0.005
rates = "meta_sgd"
lr = 5e-4
max_steps = 300
