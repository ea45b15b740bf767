"""How the members of a world agree on the next one: one member's part, with no I/O.

A *world* is a list of members and its number, the *epoch*. A member that wants a new one sends all others a *vote*:
whom it would exclude, and which newcomer it would admit. It merges their votes into its own. Both parts only ever move
one way, so members that hear each other converge on one proposal, with no leader. A member that has that proposal from
everybody in it, and finds a quorum there, enters the next world and says so. The world has *formed* once all have.

A quorum is a majority of the members that are not proven dead. Two sides can both have one only if one of them counts
the death of a member that voted with the other. Three rules prevent that:

- A member cuts another off before it votes without it. On one host that fences the other, which from then on may not
  count this member's death.
- Nobody listens to a member that it has cut off.
- A world admits one newcomer at most, which may not report deaths until a world has formed with it.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class World:
    epoch: int
    members: tuple[str, ...]


@dataclass(frozen=True)
class Vote:
    out: frozenset[str]
    dead: frozenset[str]  # those of `out` whose death is proven
    newcomer: str | None


@dataclass(frozen=True)
class Message:
    world: World
    vote: Vote | None = None  # None says only that the sender is in this world


@dataclass(frozen=True)
class Send:
    to: tuple[str, ...]
    message: Message


@dataclass(frozen=True)
class CutOff:
    member: str


@dataclass(frozen=True)
class Enter:
    world: World


Action = Send | CutOff | Enter


class Agreement:
    """Each event appends to `actions`, which the caller must carry out in order.

    Messages may be lost, late or out of order. `world` is None for a newcomer.
    """

    def __init__(self, own: str, world: World | None) -> None:
        self.own = own
        self.world = world or World(-1, ())
        self.actions: list[Action] = []
        self.regrouping = world is None  # from `open` until a world has formed
        self.gone: set[str] = set()
        self.dead: set[str] = set()
        self.votes: dict[str, Vote] = {}  # each member's latest in this world
        self._present = set(self.world.members)
        self._newcomer: str | None = None
        self._may_report_deaths = world is not None
        self._fenced_by: set[str] = set()

    def open(self, newcomer: str | None = None) -> None:
        """This member wants a new world, and knows of a process that waits to join."""
        self.regrouping = True
        self._consider(newcomer)
        self._vote()

    def lose(self, member: str) -> None:
        """It is dead, frozen or out of reach, for all that this member knows."""
        self._cut_off(member)
        self._advance()

    def confirm_death(self, member: str) -> None:
        """Its host shows that it has ended, or it said goodbye. Any fence notice from it must come first."""
        if self._may_report_deaths and member not in self._fenced_by:
            self.dead.add(member)
        self.lose(member)

    def fenced_by(self, member: str) -> None:
        """It has cut this member off."""
        self._fenced_by.add(member)
        self.lose(member)

    def receive(self, sender: str, message: Message) -> None:
        world, vote = message.world, message.vote
        if sender in self.gone or (world.epoch < self.world.epoch and sender in self.world.members):
            return
        if world.epoch > self.world.epoch and self.own in world.members:
            self._enter(world)
        if world != self.world or (vote and self.own in vote.out):
            return self.lose(sender)
        self._present.add(sender)
        if vote:
            if sender not in self.votes or _is_later(vote, self.votes[sender]):
                self.votes[sender] = vote
            for member in sorted(vote.out):
                self._cut_off(member)
            self.dead |= vote.dead
            self._consider(vote.newcomer)
        self._advance()

    @property
    def kept(self) -> list[str]:
        return [member for member in self.world.members if member not in self.gone]

    @property
    def awaited(self) -> list[str]:
        """The members that have yet to take the step that this one has taken."""
        own = self.votes.get(self.own)
        if own is None:
            return [member for member in self.kept if member not in self._present]
        return [m for m in self.kept if m not in self.votes or not _proposes_the_same(self.votes[m], own)]

    @property
    def is_stuck(self) -> bool:
        """Whether all who are left agree, and are too few. Only more proofs of death can help."""
        return self.own in self.votes and not self.awaited

    def is_quorum(self, count: int) -> bool:
        return 2 * count > sum(member not in self.dead for member in self.world.members)

    def _advance(self) -> None:
        if not self.regrouping or not self.world.members:
            return
        # Any other vote is from a member that has seen this world form, and is calling `regroup` anew.
        cannot_form = not self.gone.isdisjoint(set(self.world.members) - self._present)
        if self.own in self.votes or cannot_form or any(vote.out for vote in self.votes.values()):
            self._vote()
        elif not self.awaited:
            self.regrouping, self._may_report_deaths = False, True

    def _vote(self) -> None:
        members = frozenset(self.world.members)
        vote = Vote(members & self.gone, members & self.dead, self._newcomer)
        if vote != self.votes.get(self.own):
            self.votes[self.own] = vote
            self._tell_all(Message(self.world, vote))
        if not self.awaited and self.is_quorum(len(self.kept)):
            newcomers = [self._newcomer] if self._newcomer else []
            self._enter(World(self.world.epoch + 1, (*self.kept, *newcomers)))
            self._advance()

    def _enter(self, world: World) -> None:
        self.world, self.votes, self._present, self._newcomer = world, {}, {self.own}, None
        self.actions.append(Enter(world))
        self._tell_all(Message(world))

    def _consider(self, newcomer: str | None) -> None:
        if newcomer and newcomer not in self.world.members:
            self._newcomer = min(newcomer, self._newcomer or newcomer)

    def _cut_off(self, member: str) -> None:
        if member not in self.gone:
            self.gone.add(member)
            self.actions.append(CutOff(member))

    def _tell_all(self, message: Message) -> None:
        self.actions.append(Send(tuple(member for member in self.kept if member != self.own), message))


def _proposes_the_same(one: Vote, other: Vote) -> bool:
    return (one.out, one.newcomer) == (other.out, other.newcomer)


def _is_later(vote: Vote, than: Vote) -> bool:
    """Of two votes by one member."""
    if vote.out != than.out:
        return vote.out > than.out
    return vote.newcomer is not None and (than.newcomer is None or vote.newcomer < than.newcomer)
