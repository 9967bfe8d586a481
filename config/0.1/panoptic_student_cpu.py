# Stage 2 for small objects: a U-Net with no backbone. Use with the teacher's --data and --shots, and --pseudo_labels.
stage = 2
backbone = "none"
view = (256, 256)
crop = 80
min_zoom = 0.85
turns = True
min_area = 0.0002
lr = 4e-3
max_steps = 1500
