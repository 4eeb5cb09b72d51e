"""The settings of the curation commands, under the path by which the command line finds them."""

from rewardkit.commands.data.aggregate import AggregateSettings
from rewardkit.commands.data.label import LabelSettings
from rewardkit.commands.data.select import FilterSettings, SelectSettings, SuspectsSettings
from rewardkit.commands.data.split import DividingSettings, OverlapSettings, SplitSettings

__all__ = [
    "AggregateSettings",
    "DividingSettings",
    "FilterSettings",
    "LabelSettings",
    "OverlapSettings",
    "SelectSettings",
    "SplitSettings",
    "SuspectsSettings",
]
