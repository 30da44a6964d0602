"""The WSGI application: `gunicorn -c python:tiercel.gunicorn_conf tiercel.wsgi:app`."""

from tiercel.api.app import create_app
from tiercel.settings import Settings

app = create_app(Settings.from_environment())
