# The published solver on S-COCO (Koguciuk et al., 2021), with DeTone's regressor and its own loss.
# Add an estimator's preset, and homography_bihome.py for the biHomE loss.
model = "detone"
loss = "mse"
depth = 34
weights = "timm/resnet34.a1_in1k"
distortion = 0
clip = False
normalize = False
batch_size = 64
lr = 5e-3
betas = (0.9, 0.999)
schedule = "step"
warmup_steps = 0
weight_decay = 0
grad_clip = 0
max_steps = 90_000
log_every = 100
eval_every = 3600
val_pairs = 2304
num_workers = 8
