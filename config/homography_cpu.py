# Our matcher for whole photos, in any look. Use with --data=FOLDER.
model = "turning_matcher"
hard = 0.5
repaint = 0.6
match_weight = 100
lr = 5e-3
weight_decay = 0.05
max_steps = 2600
