# Last in a list of published presets: train that estimator with the biHomE loss.
loss = "bihome"
mu = 0.01
batch_stats = True  # on raw features with frozen statistics, a blur would score well
