"""All that the server can do, apart from how a dialect words it."""

from rollout import Engine
from rollout.server.adapters import Adapters
from rollout.server.control import Control
from rollout.server.samples import Samples
from rollout.server.settings import Settings
from rollout.server.text import Text
from rollout.server.updates import Updates


class ServerCore:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine, self.settings, self.text = engine, settings, Text(engine)
        self.updates = Updates(engine, settings.transfer_timeout)
        self.samples = Samples(engine, self.updates, settings)
        self.control = Control(engine, self.updates)
        self.adapters = Adapters(engine, self.control, self.updates, settings.served_model_name)
