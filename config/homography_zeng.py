# After homography_scoco.py or homography_pdscoco.py: Zeng's perspective field.
model = "zeng"
loss = "smooth_l1"
lr = 1e-3
