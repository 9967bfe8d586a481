# The published enhancer: five filters on the whole frame, with no mask. Its recipe was not released.
# Use with --data=FOLDER of well-exposed photos.
model = "enhancer"
loss = "fmse"
jitter = 0
lr = 3e-4
max_steps = 1500
