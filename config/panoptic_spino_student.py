# After panoptic_cityscapes.py or panoptic_kitti360.py: the published stage 2, with the ViT-Adapter.
# Use with --pseudo_labels=FOLDER. Without the adapter: --student=decoders --view=504,1008 --batch_size=24.
stage = 2
student = "adapter"
view = (448, 896)
min_zoom = 1
min_area = 0
width = 16
sigma = 8
batch_size = 8  # 4 on each of two GPUs
lr = 1e-4
schedule = "step"
max_steps = 600 * 372  # epochs of Cityscapes
eval_every = 10_000
num_workers = 8
