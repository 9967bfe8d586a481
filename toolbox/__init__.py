"""What another project would pip-install. Nothing here knows a script or a task's network."""
