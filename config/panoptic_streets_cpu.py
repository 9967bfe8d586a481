# Stage 1 for street scenes, SPINO's own domain. Use with --data=FOLDER --shots=10.
view = (504, 672)
crop = 0
min_zoom = 0.6
views = 12
view_jitter = 0.3
hidden = 128
detail = 0
hardest = 1.0
balance = 0.3
mirror = True
lr = 2e-3
max_steps = 500
