"""The criteria by which a reward judges a row."""

from rewardkit.core.errors import InputError
from rewardkit.core.reward import Reward
from rewardkit.judges.criteria import Criterion, parse_criteria
from rewardkit.judges.judge import Checklist
from rewardkit.judges.prompts import CannotJudge
from rewardkit.judges.stand_ins import judges_in
from rewardkit.preference.rows import Row


def criteria_of(reward: Reward, row: Row) -> list[Criterion]:
    """Those of the checklist judge in `reward`, or else the row's `criteria`. Each has `text` and `weight`."""
    checklists = [judge for judge in judges_in(reward) if isinstance(judge, Checklist)]
    if len(checklists) > 1:
        raise InputError(f"{reward.name} has {len(checklists)} checklists. Put all of their criteria into one.")
    try:
        return checklists[0].settings.criteria_for(row.meta) if checklists else parse_criteria(row.meta.get("criteria"))
    except CannotJudge as error:
        if checklists:  # the judge will leave the row's responses unscored, and say why
            return []
        raise InputError(f"{row.where}: {error}, in a column `criteria`, or use a checklist judge.") from None
