# Stage 1 for street scenes, SPINO's own domain. Use with --data=FOLDER --shots=10.
view = (364, 476)
object_size = 0
crop = 0
min_zoom = 0.4
views = 14
view_jitter = 0.3
hidden = 128
detail = 0
dropout = 0.45
points = 512
hardest = 0.5
balance = 0.4
scales = (1, 2)
snap = 3
max_steps = 400
