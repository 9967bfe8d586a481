# The enhancer: five filters on the whole frame, with no mask. Use with --data=FOLDER of well-exposed photos.
enhancer = True
transfer_share = 0
jitter = 0
