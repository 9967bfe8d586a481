# The default model, trained for longer on real footage and on collages made from it.
# Use with --data=FOLDER, and --cutouts=FOLDER if you have photos with masks.
whole_frames = True
size = 96
any_t_share = 0  # half of the collages have other times than the middle
shrink_share = 0.4
collage_share = 0.3
warmup_steps = 50
max_steps = 4500
eval_every = 0
