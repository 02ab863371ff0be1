"""Random traces of sessions, and their send times by the rules of docs/turns.md in plain Python."""

import random
from itertools import pairwise


def random_rows(seed, sessions=6):
    """Forks, joins, links across labels, unknown think times and unusable rows. Ids are `r0`, `r1`, ..."""
    rng, rows, at = random.Random(seed), [], 0.0
    for number in range(rng.randint(2, 5 * sessions)):
        at += rng.choice([0, 0.25, 0.5, 4])
        label = rng.choice([None, *map(str, range(sessions))])
        earlier = [
            n for n, row in enumerate(rows) if (label and row["session"] == label) or rng.random() < 0.01
        ]
        after = rng.sample(earlier, min(len(earlier), rng.choice([0, 1, 1, 1, 2, 3])))
        rows.append(
            {"at": at, "session": label, "after": [f"r{n}" for n in after]}
            | {"think_s": rng.choice([None, 0, 0.125, 1, 8]) if after else None}
            | {"output_tokens": 0 if number and rng.random() < 0.2 else rng.randint(1, 9)}
        )
    return rows


def send_times(rows, latency, speed=1, max_gap=10, concurrency=None):
    """Row number -> seconds. `latency` gives that of a row number, whatever else is in flight."""
    parents = [[int(id[1:]) for id in row["after"]] for row in rows]
    sent = [n for n, row in enumerate(rows) if row["output_tokens"]]
    groups = []
    for n, row in enumerate(rows):
        near = {
            m
            for m in range(n)
            if m in parents[n] or (row["session"] and rows[m]["session"] == row["session"])
        }
        joined = {n}.union(*(group for group in groups if group & near))
        groups = [group for group in groups if not group & near] + [joined]
    sessions = [members for group in sorted(groups, key=min) if (members := sorted(group & {*sent}))]

    def clock(members):
        times = {members[0]: 0}
        for before, n in pairwise(members):
            times[n] = times[before] + min(rows[n]["at"] - rows[before]["at"], max_gap) / speed
        return times

    def awaited(n):
        return {m for parent in parents[n] for m in ([parent] if parent in sent else awaited(parent))}

    times, free = {}, [0] * (concurrency or 0)
    for members in sessions:
        traced = {n: min(free) + at for n, at in clock(members).items()} if concurrency else clock(sent)
        for n in members:
            ends, think = [times[m] + latency(m) for m in awaited(n)], rows[n]["think_s"]
            due = max(ends) + min(think or 0, max_gap) / speed if ends else 0
            decides = ends and think is not None and all(parent in sent for parent in parents[n])
            times[n] = due if decides else max(due, traced[n])
        if concurrency:
            free[free.index(min(free))] = max(times[n] + latency(n) for n in members)
    return times
