"""Draws what a world is made of, and what happens in it next."""

import random

from tests.crashes.programs import OPTIONS, SECONDS, TRAITS, Author, draw_kinds
from tests.crashes.world import DAY_SECONDS, ERRORS, open_world

STOPS = ("crash", "close", "power", "crash", "power")
# Each feature, and the share of worlds that have it. Leaving many out of each world lets the rest
# meet more often, and lets the oracle be strict about what didn't happen.
FEATURES = {
    **dict.fromkeys(OPTIONS, 0.6),
    **TRAITS,
    "retirements": 0.25,
    "disk_faults": 0.5,
    "holds": 0.5,
    "jumps": 0.5,
    "wrong_clock": 0.3,
    "uninstalls": 0.4,
    "refusals": 0.5,
    "prunes": 0.4,
    "drains": 0.4,
    "client": 0.25,
    "retries": 0.5,
    "schedules": 0.25,
    "deletes": 0.35,
    "retention": 0.3,
    "restores": 0.2,
    "large_values": 0.3,
    "small_slices": 0.4,
}

FAR_SECONDS = (365 * DAY_SECONDS, -365 * DAY_SECONDS)
SCHEDULE_VERBS = ("resume_schedule", "resume_schedule", "pause_schedule", "backfill")
STEPS = 60


def draw_features(rng, without=(), always=()):
    drawn = {name for name, share in FEATURES.items() if rng.random() > 1 - share}
    return drawn.union(always).difference(without)


def draw_happening(world, rng):
    """A method of `world`, by name, and its arguments."""
    pick, below = rng.choice, rng.randrange

    def client():
        return "client" in world.features and pick((False, True))

    def programs():
        labels = (f"r{len(world.roots) + n}" for n in range(pick((1, 1, 1, 3))))
        return [Author(rng, label, world.kinds, world.features).node() for label in labels]

    def lasting_task():
        label = f"r{len(world.roots)}"
        return Author(rng, label, world.kinds, world.features, size=3).lasting_task()

    def lag():
        return pick((None, None, *SECONDS))

    def meddle(*verbs):
        return "ask", pick(verbs), below(1000), client()

    # The feature that each needs, and its weight.
    table = [
        (None, 10, lambda: ("run", below(12), pick((0, 0, *SECONDS)))),
        (None, 6, lambda: ("start", client(), *programs())),
        (None, 6, lambda: ("stop", pick(STOPS))),
        (None, 5, lambda: ("stop_at_commits", pick(STOPS), [below(1, 9) for _ in range(6)])),
        (None, 1, lambda: ("cut_power_at_write", below(1, 40), below(1000))),
        (None, 2, lambda: meddle("abort")),
        (None, 5, lambda: meddle("send", "answer")),
        (None, 1, lambda: ("settle",)),
        ("disk_faults", 0.6, lambda: ("fail_writes", below(1, 40), pick((1, 5)), pick([*ERRORS]))),
        ("holds", 1, lambda: meddle("hold")),
        ("retries", 4, lambda: meddle("retry")),
        ("retries", 4, lambda: meddle("settle")),
        ("messages", 2, lambda: meddle("request")),
        ("jumps", 2, lambda: ("jump", pick((0.02, -0.02, 100, -100)))),
        ("wrong_clock", 1, lambda: ("show_a_wrong_time", pick(FAR_SECONDS), pick(SECONDS))),
        ("uninstalls", 3, lambda: ("uninstall", below(1000))),
        ("uninstalls", 3, lambda: ("install",)),
        ("refusals", 5, lambda: meddle("misuse", "misuse", "misuse", "answer_badly")),
        ("prunes", 2, lambda: ("prune", pick((0, 0, *SECONDS)), client())),
        ("drains", 1, lambda: ("drain_and_close", pick((0, 1, *SECONDS)))),
        ("schedules", 2, lambda: ("pass_a_firing", pick((None, *STOPS)), pick((1, 1, 4)))),
        ("schedules", 3, lambda: ("see_to_schedule", pick(SCHEDULE_VERBS), below(2), client())),
        ("deletes", 4, lambda: ("delete", below(1000), client())),
        ("retention", 2, lambda: ("grow_old", pick(STOPS), lasting_task(), below(2))),
        ("restores", 1, lambda: ("back_up",)),
        ("restores", 1, lambda: ("restore", pick(STOPS))),
        ("restores", 2, lambda: ("restore_a_stale_backup", pick(STOPS), lag(), *programs())),
    ]
    weights, draws = zip(
        *(row[1:] for row in table if row[0] in (None, *world.features)), strict=True
    )
    return rng.choices(draws, weights)[0]()


async def live_a_random_life(seed, *, without=(), always=(), location=None):
    """One world whose every choice comes from `seed`."""
    rng = random.Random(seed)
    features = draw_features(rng, without, always)
    async with open_world(draw_kinds(rng, features), features, rng, location) as world:
        for _ in range(STEPS):
            await world.undergo(*draw_happening(world, rng))
        await world.finish()
    return world
