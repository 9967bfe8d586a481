# The matcher with labels, trained for longer and for whole photos. Use with --data=FOLDER.
hard = 0.5
max_steps = 3000
