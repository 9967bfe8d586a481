# The matcher with the biHomE loss and no labels. Use with --data=FOLDER.
loss = "bihome"
mu = 0.001
size = 96
rho = 24
lr = 3e-3
max_steps = 400
