# After interp_paper_cpu.py, with --init_from=its last.pt: meta-training, with one inner step and Meta-SGD's rates.
# The paper's control, plain fine-tuning, is the same with --inner_steps=0 --rates=fixed.
inner_steps = 1
inner_lr = 1e-4
rates = "meta_sgd"
rates_lr = 1.0
lr = 1e-4
schedule = "plateau"
warmup_steps = 0
grad_clip = 0
max_steps = 300
dtype = "float32"  # half precision is coarser than an inner step
