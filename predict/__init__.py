"""A trained model on people's files, one file for each task. Each is given its script's function for one array."""
