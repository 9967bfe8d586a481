# The published network, synthesis and dynamic loss, on small pictures and without ImageNet's weights or composites.
# Use with --data=FOLDER of photos with masks. The paper compares it with --loss=last.
model = "efficientnet"
weights = ""
size = 64
loss = "dynamic"
loss_stride = 1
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
max_steps = 1600
eval_every = 800
