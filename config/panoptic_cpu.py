# Stage 1 for objects of any size, from about ten labelled images: the default, in full. Use with --data=FOLDER.
views = 24
max_steps = 1200
