# Stage 1 for objects of any size, from about ten labelled images: the default, in full. Use with --data=FOLDER.
defect_share = 0.08
views = 24
max_steps = 1200
