# Stage 2 for small objects: a U-Net with no backbone. Use with the teacher's --data and --shots, and --pseudo_labels.
stage = 2
backbone = "none"
view = (128, 128)
object_size = 13
crop = 64
turns = True
exposure = 0.3
contrast_window = 56
hardest = 1.0
min_area = None
min_confidence = None
lr = 4e-3
muon = 3
max_steps = 1500
