# The default model, for longer, on real footage, on compressed copies of it, and on collages made from it.
# Use with --data=FOLDER, and --cutouts=FOLDER if you have photos with masks.
whole_frames = True
size = 96
any_t_share = 0.3
shrink_share = 0.4
codec_share = 0.45
collage_share = 0.27
page_share = 0.15
optimizer = "muon"
lr = 4e-3
weight_decay = 0.02
warmup_steps = 50
max_steps = 2000
eval_every = 0
