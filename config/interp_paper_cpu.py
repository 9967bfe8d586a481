# SAVFI's first stage at a CPU's size: the published VoxelFlow, a quarter as wide, trained plainly.
# interp_paper_meta_cpu.py is the second. VoxelFlow's motion is a share of the frame, so keep `size` near the frames'.
model = "voxelflow"
width = 8
loss = "mse"
size = 128
any_t_share = 0
support_size = 448
batch_size = 4
lr = 1e-3
max_steps = 2000
eval_every = 0
