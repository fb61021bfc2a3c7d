"""`antiphon serve`: its flags. What it runs is imported later, so that --help is quick."""

import argparse

from antiphon.cli.config import add_config_flag
from antiphon.cli.engine_flags import add_engine_flags
from antiphon.cli.flags import add_access_flags, add_agent_flags, add_model_flags
from antiphon.cli.logs import add_log_flags
from antiphon.cli.network_flags import add_network_flags
from antiphon.cli.phone_flags import add_phone_flags
from antiphon.cli.ray_flags import add_ray_flags

FLAG_GROUPS = (
    add_config_flag,
    add_model_flags,
    add_agent_flags,
    add_access_flags,
    add_network_flags,
    add_phone_flags,
    add_log_flags,
    add_engine_flags,
    add_ray_flags,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    for add_flags in FLAG_GROUPS:
        add_flags(parser)


def run(args: argparse.Namespace) -> int:
    from antiphon.cli.lifecycle import run_server

    run_server(args)
    return 0
