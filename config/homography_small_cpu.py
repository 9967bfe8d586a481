# After homography_scoco.py and the other published presets: the same recipe, shrunk until a CPU can train it.
depth = 18
weights = "timm/resnet18.a1_in1k"
size = 32
rho = 3
batch_size = 48
lr = 2e-3
schedule = "cosine"
warmup_steps = 20
max_steps = 1800
val_pairs = 256
num_workers = 0
