# Stage 1 with DINOv2-base, larger views and three scales, for GPUs. Not yet run on a GPU.
backbone = "base"
view = (672, 672)
object_size = 28
crop = 336
min_zoom = 0.3
views = 256
hidden = 300
detail = 32
points = 16_384
scales = (1, 2, 3)
mirror = False
batch_size = 16
lr = 1e-3
max_steps = 5000
cache_gb = 8
num_workers = 4
