"""The scheduler's surroundings without a model: hops with real KV accounting, whose steps advance in any order.

A hidden state is its token. A slot of the KV cache holds the token that was written to it, and the model's next
token is a hash of what the last hop reads back. So a reply is right only if every fork, rewind and replay has left
the right tokens in the cache.
"""

from collections import deque

import torch

from petalgate_worker.engine.scheduling.batcher import SequenceState
from petalgate_worker.engine.scheduling.scheduler import Scheduler, SchedulerConfig
from petalgate_worker.model.rows import Outcome
from tests.support.simulated_cache import LAYOUTS, SimulatedCache

MAX_ACTIVE, STEP_TOKENS, RECOVERY_SECONDS = 3, 16, 1000
_WRONG_TOKEN = -1


def next_token(context):
    return hash(tuple(context)) % 1000


def continued(tokens, length):
    """What the model makes of `tokens`, up to `length` in all."""
    tokens = list(tokens)
    while len(tokens) < length:
        tokens.append(next_token(tokens))
    return tokens


class _Forgetful(set):
    def update(self, sequences):
        pass


class Hop:
    max_step_tokens = STEP_TOKENS

    def __init__(self, pages, layout, block):
        self.span, self.capacity_tokens = range(block, block + 1), pages * 16
        self.computed = 0
        self.alive, self.draining, self.rewinds = True, False, True
        self.cache = SimulatedCache(pages, layout)
        self.manager = self.cache.manager
        self.released = set()
        self.queue = deque()

    def release(self, sequences, evictable=()):
        self.manager.mark_evictable(0, evictable)
        assert self.released.isdisjoint(sequences), "released twice"
        self.released.update(sequences)
        self.manager.release(0, sequences)

    def shorten(self, lengths):
        for sequence, length in lengths.items():
            self.manager.shorten(0, sequence, length)

    def run(self, rows, chunks):
        """Each row's answer, and all the tokens that it attends to."""
        assert self.released.isdisjoint(row.sequence for row in rows), "a released sequence came back"
        answers, contexts = self.cache.run([(0, row) for row in rows], chunks)
        self.computed += sum(row.length for row, context in zip(rows, contexts, strict=True) if context)
        return answers, contexts


class Swarm:
    """A span for each layout, with two replicas each, their router, and the engine's part of a step."""

    def __init__(
        self,
        depth=1,
        pages=6,
        drafting=False,
        cache_tokens=100,
        kv_reset_lengths=(),
        layouts=("full",) * 2,
        max_active=MAX_ACTIVE,
        replay_bytes=0,
    ):
        self.drafting = drafting
        self.layouts = [LAYOUTS[name] for name in layouts for _ in range(2)]
        self.pages = [pages + 4 * bool(each.window) + each.state_bytes for each in self.layouts]
        self.hops = [self._new_hop(index) for index in range(len(self.layouts))]
        self.given_up = {}
        config = SchedulerConfig(
            max_active,
            32,
            depth,
            RECOVERY_SECONDS,
            cache_tokens,
            kv_reset_lengths,
            needs_snapshots=any(each.needs_snapshots for each in self.layouts),
            replay_bytes=replay_bytes,
        )
        self.scheduler = Scheduler(self, config, self.given_up.__setitem__)
        self.now = 0.0
        self.all_hops = list(self.hops)
        self.running, self.finished = [], []
        self.expected = {}

    def choose(self, tokens, load, excluded=(), blocks=None):
        def busyness(hop):
            return hop.draining, sum(count for route, count in load.items() if hop in route)

        spans = [self.hops[index : index + 2] for index in range(0, len(self.hops), 2)]
        spans = spans[blocks.start : blocks.stop] if blocks else spans
        usable = [[hop for hop in span if hop.alive and hop not in excluded] for span in spans]
        return tuple(min(span, key=busyness) for span in usable) if all(usable) else None

    def choose_span(self, blocks, tokens, load, excluded):
        route = self.choose(tokens, load, [*excluded, *(hop for hop in self.hops if hop.draining)], blocks)
        # A hop between two lost ones is told to free the sequence, and may then be given it again.
        for hop in route[1:-1] if route else ():
            hop.released = _Forgetful()
        return route

    def add(self, prompt, reply, salt="", differs_at=None):
        """Prompts are the start of one text, which replies continue, unless a token `differs_at` some position."""
        tokens = continued([0], prompt)
        if differs_at is not None and differs_at < prompt:
            tokens[differs_at] += 1
        self.now += 0.001
        sequence = SequenceState(tokens, prompt + reply, self.now, salt)
        self.expected[sequence] = continued(tokens, sequence.limit)
        self.running.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.running.remove(sequence)
        self.scheduler.remove(sequence)

    def schedule(self):
        steps = self.scheduler.schedule(self.now)
        for step in steps:
            assert len(step.token_ids) == sum(row.length for row in step.rows) <= STEP_TOKENS
            states, first = step.token_ids, step.hops[0]
            if first is not step.route[0]:
                states = self.scheduler.hop_inputs.read(first.span.start, step.rows)[:, 0].tolist()
            states = iter(states)
            chunks = [[next(states) for _ in range(row.length)] for row in step.rows]
            first.queue.append((step, [Outcome.DONE] * len(step.rows), chunks))
        self.running = [sequence for sequence in self.running if sequence not in self.given_up]
        return steps

    def advance(self, hop):
        """Runs the hop's oldest step."""
        step, outcomes, chunks = hop.queue.popleft()
        if not hop.alive:
            self.scheduler.fail(step, hop, outcomes)
            return
        remaining = [index for index, outcome in enumerate(outcomes) if outcome is Outcome.DONE]
        results = hop.run([step.rows[index] for index in remaining], [chunks[index] for index in remaining])
        for index, answer, context in zip(remaining, *results, strict=True):
            outcomes[index], step.nearest[index] = answer
            if context and (sequence := step.sequence(index)):
                known = min(len(context), len(sequence.tokens))
                assert context[:known] == sequence.tokens[:known], "a hop holds other tokens"
                if hop is step.route[-1]:
                    self._sample(sequence, context, step.rows[index].outputs)
        if hop is step.hops[-1]:
            self.scheduler.complete(step, outcomes, self.now)
            return
        following = step.route[step.route.index(hop) + 1]
        following.queue.append((step, outcomes, chunks))
        done = [index for index, outcome in enumerate(outcomes) if outcome is Outcome.DONE]
        if done and self.scheduler.hop_inputs:
            states = torch.tensor([[token] for index in done for token in chunks[index]])
            self.scheduler.hop_inputs.write(
                following.span.start, [step.rows[index] for index in done], states
            )

    def _sample(self, sequence, context, outputs):
        for end in range(len(context) - outputs + 1, len(context) + 1):
            sequence.append(next_token(context[:end]))
            if sequence.tokens[-1:] != context[end : end + 1]:
                break
        length = len(sequence.tokens)
        if length == sequence.limit:
            self.remove(sequence)
            self.finished.append(sequence)
        elif outputs and self.drafting and sequence.speculates and length + 2 < sequence.limit:
            sequence.draft = [self.expected[sequence][length], _WRONG_TOKEN]

    def turn(self):
        """Schedules, and runs those steps to their end."""
        self.now += 0.3
        steps = self.schedule()
        while busy := [hop for hop in self.all_hops if hop.queue]:
            self.advance(busy[0])
        return steps

    def run_pipelined(self, most_steps):
        """Schedules after each hop's step, as the engine does. Gives all the steps."""
        steps = self.schedule()
        while busy := [hop for hop in self.all_hops if hop.queue]:
            self.advance(busy[0])
            steps += self.schedule()
            assert len(steps) <= most_steps, "the sequences make no progress"
        assert not self.running
        self.check_replies()
        return steps

    def run_to_end(self):
        """Gives all the steps."""
        steps = []
        for _ in range(100 * len(self.running)):
            if self.running:
                steps += self.turn()
        assert not self.running, "a sequence starved"
        self.check_replies()
        return steps + self.turn()

    def check_replies(self):
        for sequence, expected in self.expected.items():
            assert sequence.tokens == expected[: len(sequence.tokens)], "a wrong KV cache has changed a reply"

    def restart(self, index):
        self.hops[index].alive = False
        self.hops[index] = self._new_hop(index)
        self.all_hops.append(self.hops[index])

    def _new_hop(self, index):
        return Hop(self.pages[index], self.layouts[index], index // 2)


def one_route(**options):
    swarm = Swarm(**options)
    for replica in swarm.hops[1::2]:
        replica.alive = False
    return swarm
