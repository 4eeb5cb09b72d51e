"""A scripted judge that ranks the last responses in a prompt of CycleAlign's."""

import atexit
import re
from contextlib import ExitStack

import judge_server

from rewardkit.extend import Spec, reward_builder


def responses_in(question):
    last_listing = re.split(r"</prompt\d*>", question)[-1]
    return [match[2] for match in re.finditer(r"<(response\d*)>\n(.*?)\n</\1>", last_listing, re.DOTALL)]


def by(quality):
    def answer(question):
        qualities = list(map(quality, responses_in(question)))
        order = sorted(range(len(qualities)), key=lambda index: -qualities[index])
        return "Ranking: " + " > ".join(str(index + 1) for index in order)

    return answer


class Swayed(Spec):
    """It starts its own server. An example turns its order round, so a run that loses one goes another way."""

    def builder(self, origin):
        def answer(question):
            return by(lambda text: -len(text) if "An example." in question else len(text))(question)

        servers = ExitStack()
        atexit.register(servers.close)
        return reward_builder(servers.enter_context(judge_server.running(answer)).spec(), origin)
