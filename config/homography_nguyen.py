# After homography_scoco.py or homography_pdscoco.py: DeTone's network with Nguyen's photometric loss.
loss = "photometric"
