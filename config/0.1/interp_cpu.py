# The default model, trained for longer on real footage. Use with --data=FOLDER.
whole_frames = True
any_t_share = 0.05
max_steps = 1500
