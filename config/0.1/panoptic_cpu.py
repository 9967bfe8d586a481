# Stage 1 for small objects in images that have no up, such as cells. Use with --data=FOLDER --shots=10.
turns = True
min_area = 0.0002
min_confidence = 0.8
mirror = True
max_steps = 1200
