# The default model, trained for longer on more shapes. The published method is in shape_paper_cpu.py.
shapes = 10_000
max_steps = 4000
eval_every = 2000
