"""The built-in data: scenes, collages and a robot's renderer."""
