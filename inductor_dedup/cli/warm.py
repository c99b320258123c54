"""The ``warm`` command: builds the winners on record, before a program asks for them."""

from __future__ import annotations

import importlib
import json
import os
import sys
from argparse import Namespace

import inductor_dedup

from ..errors import SettingsError
from ..settings import Settings
from ..support.tables import printable
from .caches import open_store


def warm(options: Namespace) -> int:
    """Build the binaries that a cache's records name, from the kernels in these modules."""
    settings = Settings.resolve(None, cache_dir=options.cache_dir, workers=options.workers)
    if settings.cache_dir is None and not os.environ.get("TRITON_CACHE_DIR"):
        raise SettingsError(
            "warm needs --cache-dir, INDUCTOR_DEDUP_CACHE_DIR or TRITON_CACHE_DIR, as the program "
            "will have them; without one, Triton's cache moves while a program runs"
        )
    store = open_store(options.cache_dir)
    sys.path.insert(0, os.getcwd())
    for name in options.modules:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise SettingsError(f"cannot import {name}: {error}") from error
    from ..building import warming
    from ..support import machine

    workers = machine.cores_for_this_rank() if settings.workers == "auto" else settings.workers
    inductor_dedup.install(cache_dir=options.cache_dir, workers=workers)
    installation = inductor_dedup._installation
    if installation is None or installation.context is None:
        raise SettingsError("warm cannot run on this torch; `inductor-dedup doctor` says why")
    outcome = warming.warm(installation.context, store)
    if options.json:
        print(json.dumps(vars(outcome), indent=2))
    else:
        for skipped in outcome.skipped:
            print(printable("Skipped {kernel} ({id}): {why}".format(**skipped)))
        print(
            f"Built {outcome.built} binaries, found {outcome.found} in the cache, "
            f"and skipped {len(outcome.skipped)} records."
        )
    return 0
