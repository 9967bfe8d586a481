# The matcher with labels, trained for longer. Use with --data=FOLDER.
max_steps = 3600
