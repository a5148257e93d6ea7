"""What a replica serves, by name: base models, and adapters on them."""

import asyncio
import gc
import json
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from millrace_schemas.errors import BadInput, NotFound
from millrace_services.layout import ADAPTER_CONFIG
from millrace_services.settings import Settings

if TYPE_CHECKING:
    from millrace_inference.adapters import Adapter
    from millrace_inference.engine import Engine

IDLE_SECONDS = 600  # a base model unused for this long makes way for the next one to be loaded


class Served(NamedTuple):
    engine: "Engine"
    adapter: "Adapter"
    parent: str | None = None  # an adapter's base model


class Catalog:
    def __init__(self, settings: Settings) -> None:
        self.served: dict[str, Served] = {}  # the most recently used comes last
        self._settings = settings
        self._engines: dict[str, Engine] = {}
        self._used_at: dict[str, float] = {}
        # transformers changes global state while it loads a model, so load one at a time.
        self._loader = ThreadPoolExecutor(1, "loader")

    def use(self, name: str) -> Served:
        if name not in self.served:
            raise NotFound(f"The model `{name}` does not exist.")
        served = self.served[name] = self.served.pop(name)
        self._used_at[served.parent or name] = time.monotonic()
        return served

    async def load_base(self, name: str) -> Served:
        if name not in self.served:
            self._unload_idle_bases()
            loop = asyncio.get_running_loop()

            def load() -> None:
                from millrace_inference.engine import Engine  # torch is imported only once there is work

                if name not in self._engines:
                    gc.collect()  # frees what was just unloaded
                    self._engines[name] = Engine(name, self._settings)

            await loop.run_in_executor(self._loader, load)
            self.served[name] = Served(self._engines[name], self._engines[name].base)
        return self.use(name)

    async def load_adapter(self, name: str, folder: Path, base_model: str | None = None) -> None:
        """Reads the weights beside the running engine, which does not pause."""
        if name in self.served:
            raise BadInput(f"The lora adapter '{name}' has already been loaded.")
        if not (folder / ADAPTER_CONFIG).is_file():
            raise NotFound(f"{folder} holds no {ADAPTER_CONFIG}")
        parent = base_model or json.loads((folder / ADAPTER_CONFIG).read_text())["base_model_name_or_path"]
        engine = self.use(parent).engine
        self.served[name] = Served(engine, await asyncio.to_thread(engine.switch.load, folder), parent)

    def unload_adapter(self, name: str) -> None:
        if not self.use(name).parent:
            raise BadInput(f"{name} is a base model, not an adapter")
        del self.served[name]

    def _unload_idle_bases(self) -> None:
        for base in [name for name, used in self._used_at.items() if time.monotonic() - used > IDLE_SECONDS]:
            del self._used_at[base]
            self._engines.pop(base).close()
            self.served = {name: each for name, each in self.served.items() if (each.parent or name) != base}

    def close(self) -> None:
        for engine in self._engines.values():
            engine.close()
