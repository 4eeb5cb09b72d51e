"""A small algorithm with a value head."""

from rewardkit.extend import Loss, ValueAlgorithm, ValueSettings


class StepValues(ValueAlgorithm):
    """NLL on a right solution, and each step's value against its label."""

    def response_loss(self, response):
        values = response.values[response.step_ends]
        errors = (values - values.new_tensor(response.row.step_labels)).square().mean()
        nll = -response.logprobs.mean() if response.row.desirable else 0
        return Loss(nll + errors, {"value_loss": errors.item()})


class Settings(ValueSettings):
    algorithm_class = StepValues
    values_are_probabilities = True
