# The published network, synthesis and dynamic loss, on pictures of half the size and with no real composites.
# Use with --data=FOLDER of photos with masks. The paper compares it with --loss=last.
model = "efficientnet"
weights = "timm/efficientnet_b0.ra_in1k"
size = 128
loss = "dynamic"
real_share = 0
invented_share = 0
jitter = 0.05
batch_size = 16
lr = 3e-4
betas = (0.9, 0.999)
schedule = "step"
warmup_steps = 0
weight_decay = 0
grad_clip = 0
max_steps = 3600
eval_every = 1200
