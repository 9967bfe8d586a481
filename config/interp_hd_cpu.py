# Fine-tuning for fast motion, any time between two frames, and text that scrolls.
# Use with --data=FOLDER --init_from=the last.pt of interp_cpu.py, and --cutouts=FOLDER if you have photos with masks.
whole_frames = True
size = 112
any_t_share = 0.4
shrink_share = 0.4
collage_share = 0.33
page_share = 0.25
lr = 7e-4
warmup_steps = 50
max_steps = 1500
eval_every = 0
