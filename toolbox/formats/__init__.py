"""Files as people have them: folders, images, video, labels and tables."""
