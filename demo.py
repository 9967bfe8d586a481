"""Make the README's inputs in the current folder, run the five shipped models on them, and draw before and after.

An input that is already there is kept, and used. The photos come with scikit-image: the coffee (Rachel Michetti) and
the cat (Stefan van der Walt) are CC0, and the rocket (SpaceX) is in the public domain.
"""

import itertools
import os
import runpy
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import skimage
import tifffile
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import gaussian_filter

import data
from toolbox.formats.video import read_video, write_video

COMMANDS = {
    "train_harmonizer.py": "--input=cutout.png --background=room.jpg --output=result",
    "train_homography.py": "--input=left.jpg --target=right.jpg --output=panorama --canvas",
    "train_interp.py": "--input=clip.mp4 --output=slow.mp4 --factor=8 --slow_motion",
    "train_panoptic.py": "--input=nuclei.tif --output=objects",
    "train_shape.py": "--input=robot.png --output=shape",
}
SHEET = Path("out/demo.jpg")
CELL = (360, 270)  # width and height of a picture on the sheet


def cup_in_cold_light() -> np.ndarray:
    """RGBA: the cup, cut out of its photo. So the right answer is that photo."""
    outline = Image.new("L", (600, 400))
    pen = ImageDraw.Draw(outline)
    pen.ellipse((76, 62, 480, 389), fill=255)  # saucer
    pen.ellipse((172, 17, 406, 207), fill=255)  # rim
    pen.polygon([(398, 74), (410, 67), (424, 75), (414, 125), (395, 120)], fill=255)  # spoon
    cold = skimage.data.coffee() * [0.55, 0.68, 0.9] + [8, 16, 24]
    return np.dstack([cold, gaussian_filter(np.array(outline), 0.7)]).astype(np.uint8)


def tilted_rocket() -> np.ndarray:
    corners = (0, 40, 30, 426, 410, 400, 385, 10)  # x and y, anticlockwise from the top left
    photo = Image.fromarray(skimage.data.rocket())
    return np.array(photo.transform((400, 400), Image.Transform.QUAD, corners, Image.Resampling.BICUBIC))


def write_pan(path: Path) -> None:
    """Four frames that pan over the cat and zoom out."""
    rate = Fraction(12)  # frames a second
    boxes = [(100 - 22 * i, 45 - 8 * i, 400 - 14 * i, 270 - 2 * i) for i in range(4)]
    frames = ((i / rate, data.resize(skimage.data.chelsea(), 240, 320, box)) for i, box in enumerate(boxes))
    write_video(path, frames, rate, like=None)


def nuclei() -> np.ndarray:
    """uint16 [300, 400]: mottled ellipses about 25 pixels across, some of which touch."""
    rng = np.random.default_rng(0)
    light = np.zeros((300, 400))
    centres: list[np.ndarray] = []
    for centre in rng.uniform(0, light.shape, (80, 2)):
        if all(np.linalg.norm(centre - other) > 23 for other in centres):
            centres.append(centre)
            short, long = rng.uniform([10, 12], [12, 16])  # radii
            inside = skimage.draw.ellipse(centre[0], centre[1], short, long, light.shape, rng.uniform(0, np.pi))
            distances = np.linalg.norm(np.transpose(inside) - centre, axis=1)
            depth = 1 - (distances / long) ** 2  # thinner at the rim
            light[inside] = rng.uniform(600, 1400) * (0.5 + 0.5 * depth)  # photons
    mottle = np.exp(0.8 * gaussian_filter(rng.standard_normal(light.shape), 1.3))
    return rng.poisson(100 + gaussian_filter(light * mottle, 0.8)).astype(np.uint16)


def robot() -> np.ndarray:
    frame = data.SimulatedFrame("robot", seed=data.VAL_SEED + 5, backdrop=data.VAL_SEED + 5)  # unseen in training
    image, _ = data.render_robot_frame(frame, data.MOSS_RIG, 512)
    return image


def write_inputs() -> None:
    writers = {
        "cutout.png": lambda path: data.write_image(path, cup_in_cold_light()),
        "room.jpg": lambda path: data.write_image(path, skimage.data.coffee()),
        "left.jpg": lambda path: data.write_image(path, tilted_rocket()),
        "right.jpg": lambda path: data.write_image(path, skimage.data.rocket()[:, 240:]),
        "clip.mp4": write_pan,
        "nuclei.tif": lambda path: tifffile.imwrite(path, nuclei()),
        "robot.png": lambda path: data.write_image(path, robot()),
    }
    for name, write in writers.items():
        if os.path.lexists(name):
            print(f"{name} is already here, and is used as it is")
        else:
            write(Path(name))


def read(name: str) -> np.ndarray:
    return data.read_image(Path(name))


def video_frame(name: str, index: int) -> np.ndarray:
    _, image = next(itertools.islice(read_video(Path(name)), index, None))
    return image


def sheet_row(pictures: dict[str, np.ndarray]) -> np.ndarray:
    cells = {title: np.array(ImageOps.pad(Image.fromarray(image), CELL)) for title, image in pictures.items()}
    return data.titled_row(cells, height=CELL[1])


def draw_sheet() -> np.ndarray:
    composite = Image.fromarray(read("room.jpg"))
    cutout = ImageOps.pad(Image.open("cutout.png").convert("RGBA"), composite.size)
    composite.paste(cutout, mask=cutout)
    before = {
        "Harmonization: a pasted cup": np.array(composite),
        "Homography: two views": data.picture_row([read("left.jpg"), read("right.jpg")], CELL[1]),
        "Interpolation: the mean of two frames": video_frame("clip.mp4", 1) // 2 + video_frame("clip.mp4", 2) // 2,
        "Panoptic segmentation: simulated nuclei": read("nuclei.tif"),
        "Shape sensing: a rendered robot": read("robot.png"),
    }
    after = {
        "Its colours, matched to the scene": read("result/cutout.png"),
        "Aligned and blended": read("panorama/left_canvas.png"),
        "The frame between them": video_frame("slow.mp4", 12),  # halfway from 8 to 16
        "Each instance": read("objects/overlay/nuclei.jpg"),
        "Its 3D centreline, projected": read("shape/robot.png")[:, :512],  # without the plots beside it
    }
    return data.stack_rows([sheet_row(before), sheet_row(after)])


def main() -> None:
    with data.plain_errors():
        write_inputs()
        for script, flags in COMMANDS.items():
            sys.argv = [script, "--mode=predict", "--ckpt=pretrained", *flags.split()]
            print("\npython", *sys.argv, flush=True)
            runpy.run_path(str(Path(__file__).with_name(script)), run_name="__main__")  # so torch is imported once
        data.write_image(SHEET, draw_sheet())
    print(f"\nOpen {SHEET}: the inputs are above, and the results below.")


if __name__ == "__main__":
    main()
