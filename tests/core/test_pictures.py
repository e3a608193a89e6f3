"""Images, as people's programs save them, read as they look."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from infermux import InputError
from infermux.media.images import encode_picture, read_picture

COLOURS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
GREY = COLOURS[..., 0]


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, kind, **options)
    return file.getvalue()


def test_every_kind_of_source_gives_the_same_picture(tmp_path):
    (path := tmp_path / "фото.jpg").write_bytes(saved(COLOURS))
    picture = read_picture(COLOURS)
    sources = [path, Image.fromarray(COLOURS), COLOURS / 255, COLOURS.astype(int), COLOURS * np.uint16(257)]
    sources += [picture, encode_picture(picture), np.asfortranarray(COLOURS), saved(COLOURS, "BMP")]
    assert {read_picture(source) for source in sources} == {picture}
    assert (picture.pixels == COLOURS).all()
    assert read_picture(COLOURS.reshape(10, 6, 3)) != picture


def test_a_picture_does_not_change_with_its_array():
    array = COLOURS.copy()
    picture = read_picture(array)
    array[:] = 0
    assert (picture.pixels == COLOURS).all()
    assert not picture.pixels.flags.writeable


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied_once(kind, orientation, turns):
    upright = np.kron(GREY[:2, :3], np.ones((16, 16), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = orientation
    file = saved(np.rot90(upright, turns), kind, exif=exif, **{} if kind == "TIFF" else {"quality": 100})
    for source in (file, Image.open(io.BytesIO(file))):
        np.testing.assert_allclose(read_picture(source).pixels[..., 1].astype(int), upright, atol=4)


@pytest.mark.parametrize(
    "source",
    [
        GREY,
        GREY[..., None],
        saved(GREY),
        saved(GREY * np.uint16(257)),
        saved(GREY * np.uint16(257), "TIFF"),
        saved(GREY * np.uint16(257), "PPM"),
        saved(GREY / np.float32(255), "TIFF"),
        saved(GREY, "GIF"),
        saved(Image.fromarray(GREY).convert("CMYK"), "TIFF"),
    ],
    ids=["array", "one channel", "8", "16", "16 TIFF", "16 PGM", "float", "palette", "CMYK"],
)
def test_grey_keeps_its_shades(source):
    assert (read_picture(source).pixels == GREY[..., None]).all()


def test_what_is_transparent_is_white():
    black = np.array([[[0, 0, 0, 0], [0, 0, 0, 128], [0, 0, 0, 255]]], np.uint8)
    palette = Image.new("P", (3, 1))
    palette.putpalette([0] * 9)
    palette.putdata([0, 1, 2])
    premultiplied = [Image.fromarray(black).convert("RGBa"), Image.fromarray(black[..., 2:]).convert("La")]
    files = [saved(black), saved(black[..., 2:]), saved(palette, transparency=bytes([0, 128, 255]))]
    for source in (black, *files, *premultiplied):
        assert read_picture(source).pixels[0, :, 0].tolist() == [255, 127, 0]
    keyed = saved(np.array([[7, 0]], np.uint16), transparency=7)
    assert read_picture(keyed).pixels[0, :, 0].tolist() == [255, 0]


def test_a_colour_profile_is_applied_unless_it_is_broken():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"****").replace(b"bXYZ", b"rXYZ").replace(b"****", b"bXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "sBGR".encode("utf-16-be"))
    seen = read_picture(saved(COLOURS, icc_profile=swapped)).pixels
    np.testing.assert_allclose(seen.astype(int), COLOURS[..., ::-1], atol=2)
    for profile in (srgb, b"broken"):
        assert read_picture(saved(COLOURS, icc_profile=profile)) == read_picture(COLOURS)


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


@pytest.mark.parametrize(
    "metadata",
    [
        chunk(b"tEXt", b"Comment\0text")[:-1] + b"?",
        chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(3 << 20))),
        chunk(b"iCCP", b"profile\0\7damaged"),
        chunk(b"pHYs", b"\1"),
        chunk(b"eXIf", b"MM\0*\xff\xff\xff\xff"),
    ],
    ids=["checksum", "huge", "profile", "short", "exif"],
)
def test_bad_metadata_does_not_hide_a_picture(metadata):
    file = saved(COLOURS)
    assert read_picture(file[:33] + metadata + file[33:]) == read_picture(COLOURS)


def claiming(width, height):
    """A PNG whose header states that size."""
    file = saved(GREY)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is empty"),
        (b"%PDF-1.7", "none of these formats: PNG, JPEG"),
        (saved(COLOURS)[:-60], "truncated"),
        (saved(COLOURS, "JPEG")[:-20], "truncated"),
        (claiming(10_000, 10_000), "10000 × 10000 pixels, but the limit is 64,000,000"),
        (claiming(100_000, 100_000), "the limit is 64,000,000"),
        (claiming(40_000, 1), "32,768 a side"),
        (np.zeros((0, 4, 3)), "is empty"),
        (np.zeros((3, 8, 8)), "channels come first"),
        (COLOURS * 1.0, "floats from 0 to 1"),
        (np.full((2, 2), np.nan), "floats from 0 to 1"),
        ("photo.png", "pathlib.Path"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_refused(source, message):
    with pytest.raises(InputError, match=message):
        read_picture(source)


def test_an_error_names_the_file(tmp_path):
    (tmp_path / "empty.png").touch()
    for path in (tmp_path / "missing.png", tmp_path / "empty.png", tmp_path):
        with pytest.raises(InputError, match=path.name):
            read_picture(path)
