"""An S3 server for the cluster: moto's, without its line for every request."""

import logging

from moto.server import main

logging.getLogger("werkzeug").setLevel(logging.ERROR)
main()
