# The default model, trained for longer. Use with --data=FOLDER.
max_steps = 3000
