"""A model's candidates, and the profile that each one is."""

from collections.abc import Mapping
from dataclasses import replace

from draftgate.config.schema import Config, name_for
from draftgate.drafters.discovery import drafters_for, header_of, longest_draft
from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.speculation import NGRAM, Drafter, read_speculation
from draftgate.memory import Devices
from draftgate.pool.models.plan import ProfilePlan, digest, make_plans
from draftgate.search import OFF, Candidate, Source

FIRST_LENGTH = 3


class Catalogue:
    def __init__(
        self, config: Config, plans: Mapping[str, ProfilePlan], devices: Devices, *, derives: bool
    ) -> None:
        """`plans` are the user's own, and one at least is launched. Blocks."""
        self.own = dict(plans)
        self.derives = derives
        self.parent, self.launch = next((p, p.launch) for p in plans.values() if p.launch)
        self._config = config
        self._devices = devices
        self._drafters: dict[str, Drafter] = {}
        self._names: dict[Candidate, str] = {}
        self._opaque_ngrams: list[Source] = []
        self._derived: dict[Candidate, ProfilePlan] = {}
        for plan in plans.values():
            if plan.launch:
                candidate = self._read(plan, plan.launch)
                is_taken = candidate in self._names
                self._names[self._opaque(plan) if is_taken else candidate] = plan.name
        self.typed, *self.others = self._names
        self._named = set(self._drafters)
        launch = self.launch
        header = header_of(launch.args, launch.env, launch.cwd, "--model")
        self.lacks_header = derives and header is None  # -hf has yet to fetch it
        for drafter in [*(drafters_for(header, launch.info) if header else ()), Drafter(NGRAM)]:
            if not any(self._is_same(drafter, known) for known in self._drafters.values()):
                self._drafters[_key(drafter)] = drafter

    @property
    def key(self) -> str:
        """Of what the search has found. It changes with the command, the files and the binary."""
        return digest("search", self.parent.key)

    @property
    def sources(self) -> list[Source]:
        takes_ngrams = NGRAM in self.launch.info.spec_types
        found = list(self._opaque_ngrams)
        for key, drafter in self._drafters.items():
            if drafter.kind == NGRAM:
                found += [Source(key, ngram=True)] * (
                    key in self._named or (self.derives and takes_ngrams)
                )
            elif self.derives:
                found.append(
                    Source(
                        key,
                        min(FIRST_LENGTH, drafter.longest),
                        drafter.longest,
                        predictable=True,
                        takes_p_min=True,
                        chains=takes_ngrams,
                    )
                )
        return found

    def is_own(self, candidate: Candidate) -> bool:
        return candidate in self._names

    def candidate_of(self, profile: str) -> Candidate | None:
        named = (*self._names.items(), *((c, plan.name) for c, plan in self._derived.items()))
        return next((candidate for candidate, name in named if name == profile), None)

    def name_of(self, candidate: Candidate) -> str:
        """From its arguments alone, so that it is the same after a restart."""
        if candidate in self._names or candidate == OFF:
            return self._names.get(candidate, OFF.source)
        drafter = self._drafters[candidate.source]
        parts = [name_for(LlamaArgs(["--spec-type", drafter.kind]))]
        parts += [digest(drafter.args.tokens)[:4]] * (
            bool(drafter.args) and self._is_extra(drafter)
        )
        parts += [f"n{candidate.length}"] * bool(candidate.length)
        parts += [f"p{100 * candidate.p_min:g}"] * bool(candidate.p_min)
        name = "-".join(parts + ["ngram"] * candidate.chained)
        written = self._config.models[self.parent.model].profiles
        return f"{name}-derived" if name in written else name

    def plan_for(self, candidate: Candidate) -> ProfilePlan:
        """Blocks; raises ConfigError where a file has gone."""
        if candidate in self._names:
            return self.own[self._names[candidate]]
        if candidate not in self._derived:
            self._derived = {**self._derived, candidate: self._derive(candidate)}
        return self._derived[candidate]

    def arguments(self, candidate: Candidate) -> str:
        """Its speculation as this build spells it, once it has a plan."""
        plan = self._derived.get(candidate) or self.own.get(self.name_of(candidate))
        return str(plan.launch.args.speculative()) if plan and plan.launch else ""

    def _derive(self, candidate: Candidate) -> ProfilePlan:
        parent, name = self.parent, self.name_of(candidate)
        args = parent.config.args.non_speculative() + self._drafters[candidate.source].spelled(
            candidate.length, candidate.p_min, chained=candidate.chained
        )
        if self.launch.args.has("--hf-repo") and self.launch.info.knows("--offline"):
            args = args.with_default("--offline")  # or it may fetch a drafter of that type
        profiles = {name: parent.config.model_copy(update={"args": args})}
        model = self._config.models[parent.model].model_copy(update={"profiles": profiles})
        alone = self._config.model_copy(update={"models": {parent.model: model}})
        return replace(make_plans(alone, self._devices)[0][parent.model][name], parent=parent.name)

    def _read(self, plan: ProfilePlan, launch: Launch) -> Candidate:
        if plan.baseline:
            return OFF
        drafted = read_speculation(launch.args, launch.info)
        if drafted is None or _apart_from_speculation(launch) != _apart_from_speculation(
            self.launch
        ):
            return self._opaque(plan)
        drafter = drafted.drafter
        header = header_of(launch.args, launch.env, launch.cwd, "--model-draft")
        if header and (longest := longest_draft(header, drafter.kind)):
            drafter = replace(drafter, longest=longest)
        if drafter.kind == NGRAM:
            drafter = Drafter(NGRAM)
        if drafted.is_all or drafter.kind != NGRAM:
            self._drafters.setdefault(_key(drafter), drafter)
        if not drafted.is_all:
            return self._opaque(plan)
        return Candidate(_key(drafter), drafted.length, drafted.p_min, drafted.chained)

    def _opaque(self, plan: ProfilePlan) -> Candidate:
        """One that is measured as it is written, and never varied."""
        args = plan.launch.args if plan.launch else LlamaArgs()
        has_ngrams = any(not kind.startswith("draft-") for kind in args.draft_kinds())
        if has_ngrams or args.has("--spec-default"):
            self._opaque_ngrams.append(Source(plan.key, ngram=True))
        return Candidate(plan.key)

    def _is_same(self, found: Drafter, known: Drafter) -> bool:
        files = [
            [(self.launch.cwd / name).resolve() for name in each.args.files()]
            for each in (found, known)
        ]
        return found.kind == known.kind and files[0] == files[1] and not known.args.has("-hfd")

    def _is_extra(self, drafter: Drafter) -> bool:
        """Whether it is any but the command's own, whose name needs no mark."""
        return _key(drafter) != self.typed.source


def _key(drafter: Drafter) -> str:
    return f"{drafter.kind} {digest(drafter.args.tokens)}"


def _apart_from_speculation(launch: Launch) -> object:
    return launch.program, launch.env, launch.args.non_speculative().as_dict()
