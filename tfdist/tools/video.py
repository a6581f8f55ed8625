"""Records a video of an env."""

import contextlib
import dataclasses
import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
from gymnasium.envs.registration import EnvSpec

from tfdist.config import secrets
from tfdist.config.values import import_object
from tfdist.core.errors import ConfigError, EnvError, import_extra, one_line
from tfdist.envs.factories import EnvFactory
from tfdist.envs.pool import Pool
from tfdist.store.files import explaining

_USUAL_FPS = 30


def rendering(factory: EnvFactory, position: int) -> EnvFactory:
    """Returns a factory that passes `render_mode="rgb_array"`, if the env at `position` in its list takes that."""
    source = factory.source[position] if factory.count else factory.source
    if isinstance(source, EnvSpec):
        source = import_object(source.entry_point) if isinstance(source.entry_point, str) else source.entry_point
    parameters = inspect.signature(source).parameters.values() if callable(source) else None
    if parameters is None or any(p.name == "render_mode" or p.kind is p.VAR_KEYWORD for p in parameters):
        return dataclasses.replace(factory, kwargs={**factory.kwargs, "render_mode": "rgb_array"})
    return factory


@contextlib.contextmanager
def explaining_no_picture(env_name: str) -> Iterator[None]:
    """Turns the error of an env that has no `render`, or that refuses its `render_mode`, into one that says so."""
    try:
        yield
    except EnvError as error:
        cause = error.__cause__
        if isinstance(cause, NotImplementedError) or re.search("render|rgb_array", str(cause)):
            raise _no_picture(env_name, f" ({secrets.mask(repr(cause)):.200})") from None
        raise


def _no_picture(env_name: str, detail: str = "") -> ConfigError:
    return ConfigError(
        f'--video: {env_name} draws no picture{detail}. Have it take render_mode="rgb_array", and return an RGB array '
        "from `render`. To see each step as numbers, use --trace."
    )


@contextlib.contextmanager
def recording_video(pools: Sequence[Pool], path: Path) -> Iterator[Callable[[Pool, int], None]]:
    """Opens an .mp4 or .gif file, and yields a function that adds the current picture of one of `pools` as a frame.

    The video has the first env's pace, and is large enough for the first picture of each env.
    """
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise ConfigError(f"--video: name a .mp4 or .gif file, not {one_line(path.name)}")
    imageio = import_extra("imageio.v2", "video", "A video")
    is_gif = path.suffix.lower() == ".gif"
    if not is_gif:
        import_extra("imageio_ffmpeg", "video", "An .mp4 video")
    height, width, _ = np.max([_first_picture(pool).shape for pool in pools], axis=0)
    fps = pools[0].render_fps or _USUAL_FPS
    pace = {"duration": 1000 / fps, "loop": 0} if is_gif else {"fps": fps, "macro_block_size": 2}
    with explaining(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with imageio.get_writer(path, None if is_gif else "FFMPEG", **pace) as writer:
            yield lambda pool, _: writer.append_data(_fitted(np.asarray(pool.render()), height, width))


def _first_picture(pool: Pool) -> np.ndarray:
    name = pool.describe(0)
    with explaining_no_picture(name):
        picture = np.asarray(pool.render())
    if picture.ndim != 3:
        raise _no_picture(name)
    return picture


def _fitted(picture: np.ndarray, height: int, width: int) -> np.ndarray:
    """Scales a picture to the video's size. It keeps its proportions, between black bars."""
    from PIL import Image, ImageOps  # imageio depends on Pillow

    if picture.shape[:2] == (height, width):
        return picture
    return np.asarray(ImageOps.pad(Image.fromarray(picture), (width, height)))
