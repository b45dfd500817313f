"""Saving a video of an evaluation's first episode."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from offbeat import storage
from offbeat.envs.vec_env import VecEnv
from offbeat.errors import InputError, import_extra
from offbeat.sampling.evaluation import Observer

_FORMATS = {
    ".mp4": {"codec": "libx264"},
    ".webm": {"codec": "libvpx-vp9"},
    ".gif": {"codec": "gif", "pix_fmt_out": "rgb8"},
}


@contextlib.contextmanager
def video_writer(name: str | os.PathLike, env_name: str) -> Iterator[Observer]:
    """Yield an observer of an evaluation, which films its first copy's episode. Frames stream to ffmpeg."""
    if Path(name).suffix.lower() not in _FORMATS:
        raise InputError(f"video (--video) is {str(name)!r}, but must end in one of {', '.join(_FORMATS)}.")
    ffmpeg = import_extra("imageio_ffmpeg", "video")
    path = storage.output_path(name, "video")
    if sys.platform == "linux" and not os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}:
        os.environ.setdefault("MUJOCO_GL", "egl")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    writer: Any = None

    with storage.replacing(path) as scratch, contextlib.ExitStack() as stack:

        def write_frame(envs: VecEnv, _obs: Any, _actions: Any, _masks: Any, is_counted: np.ndarray) -> None:
            nonlocal writer
            if not is_counted[0]:
                return
            frame, fps = envs.render()
            if np.ndim(frame) != 3 or np.shape(frame)[2] != 3:
                raise InputError(f"{env_name} draws no RGB frames. For a video it needs render_mode='rgb_array'.")
            with storage.writing(path):
                if writer is None:
                    options = {"fps": fps, "macro_block_size": 2, "ffmpeg_log_level": "error", "quality": 7}
                    size = np.shape(frame)[1::-1]
                    writer = ffmpeg.write_frames(
                        str(scratch.resolve()), size, **options, **_FORMATS[path.suffix.lower()]
                    )
                    stack.callback(writer.close)
                    writer.send(None)
                writer.send(np.ascontiguousarray(frame, np.uint8))

        yield SimpleNamespace(before_step=write_frame, after_step=lambda step: None)
