# The paper at the size of a CPU: Zhang's network, taught by biHomE with no labels on PDS pairs. Use with --data=FOLDER.
# Its claim: --loss=photometric --model=detone, and --loss=triplet --mu=0.0004, suffer more from the distortion.
model = "zhang"
loss = "bihome"
distortion = 32  # 0 is S-COCO
clip = False
normalize = False
size = 32
rho = 3
batch_size = 24
lr = 2e-3
betas = (0.9, 0.999)
warmup_steps = 20
weight_decay = 0
grad_clip = 0
max_steps = 1800
