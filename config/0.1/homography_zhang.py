# After homography_scoco.py or homography_pdscoco.py: Zhang's content-aware network.
model = "zhang"
loss = "triplet"
lr = 1e-2
