# The matcher with the biHomE loss and no labels. Use with --data=FOLDER.
loss = "bihome"
mu = 0.001
batch_size = 4
lr = 2e-3
max_steps = 1100
