# After homography_scoco.py or homography_pdscoco.py: Zhang's content-aware network.
model = "zhang"
loss = "triplet"
lr = 1e-2
mu = 0.01 / 64  # the original's triplet term is 64 times larger than a mean, as it broadcasts over the batch
