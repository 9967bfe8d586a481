# The default model, on a finer survey, for longer, and with every kind of change and background.
# Use with --data=FOLDER of photos with exact masks.
size = 256
max_steps = 4000
eval_every = 2000
unchanged_share = 0.15
transfer_share = 0.15
regrade_share = 0.5
invented_share = 0.1
pasted_share = 0.2
region_share = 0.15
backdrop_share = 0.04
