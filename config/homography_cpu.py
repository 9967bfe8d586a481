# Our matcher for whole photos, in any look. Use with --data=FOLDER.
max_steps = 2600
