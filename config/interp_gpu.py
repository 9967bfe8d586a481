# The default model, wider and longer, for GPUs and Vimeo septuplets. Not yet run on a GPU.
# Add --collage_share=0.2 --cutouts=FOLDER for fixed cameras and text; drawing collages takes many more workers.
width = 64
size = 256
batch_size = 32
lr = 5e-4
warmup_steps = 500
max_steps = 150_000
eval_every = 10_000
num_workers = 8
