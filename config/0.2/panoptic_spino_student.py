# After panoptic_cityscapes.py or panoptic_kitti360.py: the published stage 2 on frozen DINOv2, without the adapter.
# Use with --pseudo_labels=FOLDER.
stage = 2
view = (504, 1008)
min_zoom = 1
width = 32
depth = 5
sigma = 8
small_area = 1 / 512  # 4096 pixels of Cityscapes, and 1034 of KITTI-360
max_instances = 200
labelled_share = 1 / 12
batch_size = 24  # 12 on each of two GPUs
lr = 1e-4
schedule = "step"
max_steps = 600 * 124  # epochs of Cityscapes
eval_every = 10_000
num_workers = 8
