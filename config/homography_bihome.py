# Last in a list of published presets: train that estimator with the biHomE loss.
loss = "bihome"
mu = 0.01
