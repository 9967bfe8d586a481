"""Other people's networks that timm lacks. They depend on torch alone."""
