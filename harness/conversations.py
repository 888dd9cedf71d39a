"""Long conversations for tests, as chat completions messages. The same arguments give the same conversation."""

import json
import random

SYSTEM = {"role": "system", "content": "You are a patient assistant. Answer briefly."}

# None of the generated turns shares a subject with this one, so a policy finds it only by its relevance.
FACT = "My violin teacher is called Marguerite Okonkwo, and my violin lessons are on Thursdays."
QUESTION = "What is my violin teacher called, and on which day are my violin lessons?"

_TOPICS = {
    "garden": ["tomato beds", "compost heap", "rose hedge", "seed trays", "rain barrel", "pear tree"],
    "kitchen": ["sourdough starter", "lentil soup", "iron pan", "spice rack", "pickled onions", "oven timer"],
    "bicycle": ["rear brake", "chain tension", "front tyre", "saddle height", "gear cable", "wheel spokes"],
    "database": ["slow query", "backup job", "missing index", "replica lag", "schema change", "connection pool"],
    "holiday": ["ferry tickets", "mountain hut", "train pass", "packing list", "coastal path", "hotel booking"],
    "budget": ["energy bill", "savings plan", "tax return", "grocery spending", "insurance quote", "rent increase"],
    "aquarium": ["water filter", "algae growth", "guppy fry", "tank heater", "gravel bed", "nitrate level"],
    "workshop": ["oak shelf", "blunt chisel", "dovetail joint", "varnish coat", "bench vice", "sanding block"],
}
_ASKING = [
    "I looked at the {a} again and it is worse than {n} days ago.",
    "Should I deal with the {a} before the {b}?",
    "A neighbour says the {a} hardly matters for the {topic}, but I doubt it.",
    "I can spare about {n} minutes for the {a} this evening.",
    "What would you check first about the {b}?",
]
_ANSWERING = [
    "Start with the {a}, because it affects everything else in the {topic}.",
    "Write down how the {a} looks now, and compare it after {n} days.",
    "The {b} can wait, as long as nothing about it changes suddenly.",
    "People often blame the {b} when the real trouble is the {a}.",
    "Allow {n} minutes for it, and change only one thing at a time.",
    "If that does not help, look at the {b} next and tell me what you find.",
    "A little regular care for the {a} saves a large repair later.",
]
_TURNS_PER_TOPIC = 5


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool_round(call_id, name, arguments, result):
    """An assistant message with one call, and its result."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return [assistant(None, tool_calls=[call]), {"role": "tool", "tool_call_id": call_id, "content": result}]


def history(turns, seed=0):
    """`turns` pairs of user and assistant messages, about 110 tokens a pair, no two messages alike."""
    rng, messages = random.Random(seed), []
    for turn in range(turns):
        if turn % _TURNS_PER_TOPIC == 0:
            topic = rng.choice(list(_TOPICS))
        a, b = rng.sample(_TOPICS[topic], 2)
        for speaker, templates, sentences in ((user, _ASKING, 2), (assistant, _ANSWERING, 4)):
            text = " ".join(rng.sample(templates, sentences)).format(a=a, b=b, topic=topic, n=rng.randint(2, 90))
            messages.append(speaker(f"{text} (Note {seed}.{turn}.)"))
    return messages


def chat(turns, seed=0):
    """SYSTEM, `turns` turns of which the one a quarter of the way in states FACT, and QUESTION."""
    messages, place = history(turns - 1, seed), turns // 4 * 2
    messages[place:place] = [user(FACT), assistant("I will remember who teaches you the violin, and when.")]
    return [SYSTEM, *messages, user(QUESTION)]


def agent_run(rounds, seed=0, lines=20):
    """SYSTEM, one task, and `rounds` tool rounds that each read a file of `lines` lines, about 13 tokens a line."""
    rng = random.Random(seed)
    messages = [SYSTEM, user(f"Find out why the nightly export {seed} fails, and mend it.")]
    for number in range(rounds):
        topic = rng.choice(list(_TOPICS))
        names = [rng.choice(_TOPICS[topic]).replace(" ", "_") for _ in range(lines)]
        source = "\n".join(f"def {name}_{number}(rows): return rows[:{rng.randint(1, 999)}]" for name in names)
        messages += tool_round(f"call_{number}", "read_file", {"path": f"src/{topic}/part_{number}.py"}, source)
    return messages
