"""A conversation whose answer needs a message that `auto` abridges."""

import itertools

from harness.conversations import SYSTEM, assistant, history, user

NEEDED = "Xylo quartz 4471 zebra."
NUMBER = 42
TAG = f"<recall>{NUMBER}</recall>"
ANSWER = "It was 4471."

_serials = itertools.count()


def conversation():
    """A new one each time, so that no plan is held for it. Nothing in its last message points to NEEDED."""
    messages = [SYSTEM, *history(150), user("Go on with the spice rack.")]
    messages[1] = user(f"This is chat {next(_serials)}.")
    messages[NUMBER] = assistant(f"{'Lorem ipsum dolor sit amet. ' * 30}{NEEDED}")
    return messages
