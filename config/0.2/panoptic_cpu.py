# Stage 1 for small objects in images that have no up, such as cells. Use with --data=FOLDER --shots=10.
view = (280, 280)
crop = 96
turns = True
exposure = 0.3
contrast_window = 56
interior = 0.25
min_area = 0.00015
min_confidence = 0.8
mirror = True
muon = 3
max_steps = 1000
