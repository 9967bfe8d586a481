# After panoptic_cityscapes.py: the published stage 1, on DINOv2-base, cut down to minutes on a CPU.
shots = "10"
view = (252, 336)
min_zoom = 0.4
views = 6
cache_gb = 2
points = 1024
rim = 2
scales = (1,)
boundary_scales = ()
num_workers = 0
