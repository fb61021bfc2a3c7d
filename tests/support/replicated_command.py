"""The `antiphon` command with scripted models, which replicas can load too. `--llm` names the script."""

import asyncio
import logging
import os
import sys
import time
from functools import partial

from antiphon.cli import lifecycle, main
from antiphon.engine.scheduler import Scheduler
from antiphon.errors import SetupError
from tests.support.scripted import Gate, ScriptedRecipe

STEP_SECONDS = 0.01
REPLY_WORDS = 30  # of 0.2 s, at two steps each


def _recount(prompt):
    """Names its process and repeats all that the caller has said. Asked to hang, it stops after that."""
    words = " ".join(message.text for message in prompt.messages if message.role == "user")
    return [f"{os.getpid()} {words}", *([Gate()] if words.endswith("hang") else [])]


async def load(settings):
    if settings.llm == "broken":
        raise SetupError("there is no such model")
    if settings.llm == "crashing":
        os._exit(3)
    if settings.llm == "endless":
        logging.getLogger("antiphon").warning("loading in %d", os.getpid())
        await asyncio.get_running_loop().run_in_executor(None, time.sleep, 3600)
    if settings.llm == "recount":
        return ScriptedRecipe(transcripts=[f"heard-by-{os.getpid()}"], replies=_recount)
    recipe = ScriptedRecipe(replies=["word " * REPLY_WORDS], step_seconds=STEP_SECONDS)
    recipe.scheduler = Scheduler(batch_limits={"scripted": 1})  # so that every caller costs the same
    return recipe


if __name__ == "__main__":
    from tests.support.replicated_command import load  # by a name that another process can import

    lifecycle.load_models = load
    lifecycle.start_replicas = partial(lifecycle.start_replicas, load=load)
    sys.exit(main())
