"""The file extensions that are not part of a clip's name."""

import re

# Only known extensions are dropped: game.cam1 and game.cam2 are two clips.
COMMON_EXTENSIONS = ("mp4", "avi", "mkv", "mov", "webm", "gif", "jpg", "jpeg", "png")
_RARE_EXTENSIONS = (
    r"m[24]v|m?2?ts|mpe?g|mp2|flv|f4v|wmv|asf|og[gvm]|3g[p2]|ivf|hevc|h26[456]|av1|obu|y4m|mxf|vob"
    r"|dv|divx|xvid|qt|rm|rmvb|nut|mjpe?g|apng|webp|bmp|tiff?|ppm|pgm|heic|avif|np[yz]|pt|pkl|h5"
)
CLIP_EXTENSION = re.compile(
    rf"\.(?:{'|'.join(COMMON_EXTENSIONS)}|{_RARE_EXTENSIONS})$", re.IGNORECASE
)
