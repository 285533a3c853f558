"""The settings, section by section."""

from hpk.config.base import Section
from hpk.config.control import ControlSettings
from hpk.config.images import ImageSettings
from hpk.config.network import NetworkSettings
from hpk.config.pods import NodeSettings, PodSettings
from hpk.config.pools import PoolSettings
from hpk.config.runtime import RuntimeSettings
from hpk.config.slurm import SlurmSettings
from hpk.config.volumes import VolumeSettings


class Settings(Section):
    slurm: SlurmSettings = SlurmSettings()
    pools: PoolSettings = PoolSettings()
    runtime: RuntimeSettings = RuntimeSettings()
    images: ImageSettings = ImageSettings()
    volumes: VolumeSettings = VolumeSettings()
    network: NetworkSettings = NetworkSettings()
    pods: PodSettings = PodSettings()
    node: NodeSettings = NodeSettings()
    cluster: ControlSettings = ControlSettings()
