# A few minutes on the very video that is to be slowed down.
# Use with --data=VIDEO --init_from=pretrained, and then predict as usual.
max_samples = 12  # stretches of 16 frames, however long the video is
whole_frames = True
size = 96
any_t_share = 0
shrink_share = 0.5  # the samples skip a frame; at half size their motion is the video's own
lr = 3e-4
max_steps = 300
