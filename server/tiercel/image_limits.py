"""The limits on a request's images. They are apart from `images`, because Pillow imports slowly."""

MAX_IMAGE_BYTES = 2**25
MAX_IMAGE_COUNT = 100  # per request
