"""`tiercel ca`."""

from argparse import ArgumentParser, Namespace

from tiercel.cli.database import open_database
from tiercel.store.certificate_authority import CertificateAuthority


def configure_ca(parser: ArgumentParser) -> None:
    parser.set_defaults(handler=_print_certificate)


def _print_certificate(_: Namespace) -> None:
    print(CertificateAuthority(open_database(), "https").certificate_pem.decode(), end="")
