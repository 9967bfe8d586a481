# Stage 2 for small objects: a U-Net with no backbone. Use with the teacher's --data and --shots, and --pseudo_labels.
stage = 2
backbone = "none"
view = (128, 128)
object_size = 13
crop = 64
min_zoom = 0.8
jitter = 0.2
defect_share = 0.08
mirror = False
lr = 4e-3
max_steps = 1500
