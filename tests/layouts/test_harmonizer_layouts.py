from helpers import shared

import data


def test_layouts():
    count = lambda name: tuple(map(len, data.find_photos(shared(f"data/{name}"))))  # noqa: E731
    assert (count("recolored"), count("iharmony"), count("iharmony/HCOCO")) == ((313, 157), (0, 10), (0, 4))
    assert count("coco/train2017") == (388, 0)
    photo = data.find_photos(shared("data/coco"))[0][0]
    assert 0.02 < data.read_photo(photo)[1].mean() / 255 < 0.65
