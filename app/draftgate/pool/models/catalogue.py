"""A model's candidates, and the profile that each one is."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from draftgate.config.schema import Config, name_for
from draftgate.drafters.discovery import header_of
from draftgate.engine.args.drafters import MTP, PLAIN, longest_draft
from draftgate.engine.args.flags import DRAFTER_SOURCES
from draftgate.engine.args.launch import Launch
from draftgate.engine.args.llama_args import LlamaArgs
from draftgate.engine.args.speculation import NGRAM, NGRAM_MOD, Drafter, read_speculation
from draftgate.engine.process.devices import is_remote, list_devices, peers_of
from draftgate.memory import Devices
from draftgate.pool.models.drafters import find_for, spare_memory
from draftgate.pool.models.plan import ProfilePlan, digest, make_plans
from draftgate.search import OFF, Candidate, Source
from draftgate.state.probes import StoredStamps
from draftgate.state.store import Store

FIRST_LENGTH = 3
LONGEST_LABEL = 44  # characters; a profile's name has at most 64, with its settings


class Catalogue:
    def __init__(
        self,
        config: Config,
        plans: Mapping[str, ProfilePlan],
        devices: Devices,
        *,
        derives: bool,
        store: Store | None = None,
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
        self._files_in_use: set[tuple[str, Path]] = set()  # by `own`, each after its type
        for plan in plans.values():
            if plan.launch:
                candidate = self._read(plan, plan.launch)
                is_taken = candidate in self._names
                self._names[self._opaque(plan) if is_taken else candidate] = plan.name
        self.typed, *self.others = self._names
        self._named = set(self._drafters)
        self.found = find_for(plans)
        self.spare_memory = spare_memory(config, plans, devices)
        stored = store and store.read("models", self.key, "drafters", StoredStamps.model_validate)
        self.first_stamps = stored.root if stored else {}
        self._add_found()
        self._labels = self._label_sources()
        if derives and peers_of(self.launch.args):
            self._add_local_placements()

    def is_outdated(self) -> bool:
        """Whether a drafter's file has appeared, changed or gone. Blocks."""
        now = find_for(self.own)
        # A model's disk may be away for a moment, which must not cost the search its findings.
        return now.drafters is not None and now != self.found

    @property
    def key(self) -> str:
        """Of what the search has found. It changes with the command, the files and the binary."""
        return digest("search", self.parent.key)

    @property
    def sources(self) -> list[Source]:
        takes_ngrams = NGRAM in self.launch.info.spec_types
        found = list(self._opaque_ngrams)
        for key, drafter in self._drafters.items():
            if drafter.kind in (NGRAM, NGRAM_MOD):
                is_offered = self.derives and drafter.kind in self.launch.info.spec_types
                found += [Source(key, ngram=True)] * (key in self._named or is_offered)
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
        parts = [self._labels[candidate.source]]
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
        devices = self.launch.args.value("--device")
        # Left alone, llama-server spreads a drafter over devices that the command keeps off.
        if devices and args.has("--model-draft") and candidate.source not in self._named:
            args = args.with_default("--device-draft", devices)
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
        if drafted is None or not launch.is_like(self.launch):
            return self._opaque(plan)
        drafter = drafted.drafter
        header = header_of(launch, "--model-draft")
        if header and (longest := longest_draft(header, drafter.kind)):
            drafter = replace(drafter, longest=longest)
        if drafter.kind == NGRAM:
            drafter = Drafter(NGRAM)
        if drafted.is_all or drafter.kind != NGRAM:
            self._drafters.setdefault(_key(drafter), drafter)
        if header:
            self._files_in_use.add((drafter.kind, header.files[0].resolve()))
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

    def _add_found(self) -> None:
        own = [plan.launch.args for plan in self.own.values() if plan.launch]
        has_mod = any(a.draft_kinds() == [NGRAM_MOD] or a.has("--spec-default") for a in own)
        for kind in [NGRAM] if has_mod else [NGRAM, NGRAM_MOD]:
            self._drafters.setdefault(_key(Drafter(kind)), Drafter(kind))
        for each in self.found.to_try():
            if each.path and (each.kind, each.path.resolve()) in self._files_in_use:
                continue
            if not each.path and any(_is_head(known) for known in self._drafters.values()):
                continue
            key = _key(drafter := Drafter.of(each.kind, each.path, each.longest))
            if each.path:
                # What the search knows of a file must not pass to another in its place.
                stamp = digest(self.found.stamps[each.path])
                key += f" {stamp}" * (self.first_stamps.setdefault(key, stamp) != stamp)
            self._drafters.setdefault(key, drafter)

    def _add_local_placements(self) -> None:
        """A drafter on this box crosses no network, but takes its memory. Both are measured."""
        launch = self.launch
        if named := launch.args.value("--device"):
            order = named.split(",")
        else:  # llama.cpp puts RPC devices first
            order = ["RPC", *(d.label for d in list_devices(launch.program, launch.env))]
        if not any(map(is_remote, order)):
            return
        local = next((label for label in reversed(order) if not is_remote(label)), "none")
        for key, drafter in list(self._drafters.items()):
            # Other kinds use the model's output layer, and abort away from its device, the last.
            can_move = drafter.kind == PLAIN or local == order[-1]
            is_free = drafter.args.has(*DRAFTER_SOURCES) and not drafter.args.has("--device-draft")
            if can_move and is_free:
                placed = drafter.args + LlamaArgs(["--device-draft", local])
                self._drafters[f"{key} local"] = replace(drafter, args=placed)
                self._labels[f"{key} local"] = f"{self._labels[key]}-local"

    def _label_sources(self) -> dict[str, str]:
        """The command's own drafter goes by its type, and any other file by its name."""
        files = {
            key: "" if key == self.typed.source else drafter.args.value("--model-draft") or ""
            for key, drafter in self._drafters.items()
        }
        labels: dict[str, str] = {}
        for key in sorted(files, key=lambda key: bool(files[key])):
            drafter = self._drafters[key]
            # The name goes into headers, and into MODEL@PROFILE.
            label = "-".join(re.findall(r"[A-Za-z0-9._+]+", Path(files[key]).stem))[:LONGEST_LABEL]
            label = label.strip("._+-") or name_for(LlamaArgs(["--spec-type", drafter.kind]))
            label = NGRAM_MOD if drafter.kind == NGRAM_MOD else label
            is_taken = label in labels.values()
            labels[key] = f"{label}-{digest(drafter.args.tokens)[:4]}" if is_taken else label
        return labels


def _is_head(drafter: Drafter) -> bool:
    return drafter.kind == MTP and not drafter.args.has(*DRAFTER_SOURCES)


def _key(drafter: Drafter) -> str:
    return f"{drafter.kind} {digest(drafter.args.tokens)}"
