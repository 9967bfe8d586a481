# The default model, on a finer survey, for longer, and with every kind of change and background.
# Use with --data=FOLDER of photos with exact masks.
size = 256
unchanged_share = 0.17
transfer_share = 0.15
regrade_share = 0.55
invented_share = 0.1
pasted_share = 0.18
region_share = 0.06
backdrop_share = 0.03
mood_share = 0.1
real_share = 0.015
batch_size = 64
muon = 3
max_steps = 4000
eval_every = 2000
