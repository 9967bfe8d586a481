# The default model, trained for longer. Add --model=voting for the published method at a small size.
batch_size = 32
max_steps = 9000
eval_every = 3000
