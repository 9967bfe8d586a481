# The default model, trained for longer on more shapes. Add --model=voting for the published method at a small size.
shapes = 10_000
max_steps = 4000
eval_every = 2000
