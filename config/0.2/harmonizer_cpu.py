# The default model, on a finer survey and for longer. Use with --data=FOLDER of photos with exact masks.
size = 256
max_steps = 4000
eval_every = 2000
invented_share = 0.1
