"""Breaks the protocol in one place at a time, and checks that the explorer notices.

A mutation replaces a piece of text that occurs once in the library, in whichever file, and whatever its line
breaks. So moving code needs no change here. After rewriting such a piece, rewrite its mutation to match.
"""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

ROOT = Path(__file__).resolve().parents[2]
LAST_SEED = 30000
OUTLIVES = "a base outlives its dependents"


class Mutation(NamedTuple):
    old: str
    new: str
    breaks: str  # a pattern for the promises of which the explorer must name one


MUTATIONS = {
    "a commit does not list again after its manifest": Mutation(
        "status = confirm(commit, call);", "status = S3CKPT_OK;", "success is true"
    ),
    "a commit ignores marks after its manifest": Mutation(
        "!folder_has(folder, commit->save, KEY_MARK) && !base.marked",
        "!base.marked",
        "success is true|pruning keeps enough",
    ),
    "a pin ignores marks": Mutation("head && !head->marked && commit_id", "head && commit_id", "a pin holds"),
    "a deleter ignores a pin that came after its plan": Mutation(
        "summary->pinned = folder_is_pinned(folder);", "", "a pin holds"
    ),
    "a sweep ignores a manifest that came after its plan": Mutation(
        "SAVE_UNFINISHED ? !has_manifest : commits_may_go",
        "SAVE_UNFINISHED || commits_may_go",
        "no progress is lost",
    ),
    "a prune counts damaged checkpoints": Mutation(
        "if (head->soundness != SAVE_WHOLE) return KEEP_UNSOUND;", "", "pruning keeps enough"
    ),
    "a reader does not flag damage": Mutation(
        "damage_write(series, name, save, call);", ";", "pruning keeps enough"
    ),
    "a denied manifest has failed, even after a retry": Mutation(
        "if (status == S3CKPT_DENIED && !traffic.retries)", "if (status == S3CKPT_DENIED)", "failure is true"
    ),
    "a bad chunk is not fetched again": Mutation(
        "attempt < FETCH_ATTEMPTS; attempt++) { atomic_fetch_add(",
        "false;) { atomic_fetch_add(",
        "whole or absent",
    ),
    "a scan is believed at once": Mutation(
        "!may_have_missed(before, pass, after)", "true", "never older than the latest"
    ),
    "a deleter ignores what checkpoints need": Mutation(
        "spared |= base && spare(base->summary, base->save, KEEP_NEEDED, summary->name);", "", OUTLIVES
    ),
    "a deleter ignores a dependent that came after its plan": Mutation(
        "if (later) spare_for_newcomers(&known, later);", "", OUTLIVES
    ),
    "a deleter that spares a checkpoint does not spare its bases": Mutation(
        "spared |= spare_bases(&known, each->summary, each->save);",
        "later ? false : (spared |= spare_bases(&known, each->summary, each->save));",
        OUTLIVES,
    ),
    "a manifest that cannot be read protects nothing": Mutation(
        "return summary->examined && save->id.timeline && spare_all_below(known, summary);",
        "return false;",
        OUTLIVES,
    ),
    "a base loses its manifest before its dependents": Mutation(
        "order = COMPARE(b->step, a->step);", "order = COMPARE(a->step, b->step);", OUTLIVES
    ),
    "a needed save comes back when the one above it goes": Mutation(
        "bool all = save->soundness != SAVE_UNFINISHED && save_is_dropped(head);",
        "bool all = false;",
        "a replaced save stays replaced",
    ),
    "a commit does not look for deleters of its base": Mutation(
        "*base = look.standing;",
        "*base = (struct standing){.committed = true};",
        f"success is true|{OUTLIVES}",
    ),
    "a deleter ignores holds": Mutation("spare_held(&known, folders);", "", "a hold holds"),
    "a prune counts a checkpoint whose base is lost": Mutation(
        "return check_needs(examiner, head, folder != NULL, call);",
        "return S3CKPT_OK;",
        "pruning keeps enough|a prune catches up",
    ),
    "a difference is made from a copy that is not its base": Mutation(
        "shadow->digest = *digest;",
        "if (!shadow->digest.bytes[0]) shadow->digest = *digest;",
        "whole or absent",
    ),
    "a rewind leaves no claim": Mutation(
        "write_claim(series, *timeline, &claims, call);",
        ";",
        "the later rewind wins|an abandoned launch is told",
    ),
    "a rewind ignores the clock": Mutation(
        "MAX(span.asked_ms, MAX(own, 1) + 1)", "MAX(own, 1) + 1", "the later rewind wins"
    ),
    "a first save that stalled joins its successor": Mutation(
        "if (came_earlier(heads.items[i].id.timeline, span))", "", "the later rewind wins"
    ),
    "a restore can lower the timeline": Mutation(
        "timeline_join(&root->series, MAX(restore->timeline,",
        "atomic_store(&root->series.timeline, MAX(restore->rewound ? restore->timeline : 0,",
        "a launch keeps its timeline|the later rewind wins",
    ),
}


def mutate(mutation):
    """The changed text of the one source file that the mutation applies to."""
    pattern = re.compile(r"\s+".join(map(re.escape, mutation.old.split())))
    sources = (path.read_text() for path in ROOT.glob("lib/**/*.c"))
    places = [(source, match) for source in sources for match in pattern.finditer(source)]
    assert len(places) == 1, f"{mutation.old!r} must occur once in lib/"
    source, match = places[0]
    return source[: match.start()] + mutation.new + source[match.end() :]


def first_verdict(program, seed):
    """The first broken promise from this seed on, as a match of its seed and its name."""
    assert seed <= LAST_SEED
    options = ["--from", str(seed), "--histories", str(LAST_SEED - seed + 1)]
    done = subprocess.run([program, *options], capture_output=True, text=True)
    verdict = re.search(r'^seed (\d+) breaks "(.*?)".*', done.stdout, re.MULTILINE)
    assert done.returncode == 1 and verdict, done.stdout[-2000:] + done.stderr
    return verdict


def test_every_mutation_still_applies():
    for mutation in MUTATIONS.values():
        mutate(mutation)


@pytest.mark.full
@pytest.mark.parametrize("name", MUTATIONS)
def test_the_explorer_catches(name, build, tmp_path):
    mutation, program = MUTATIONS[name], tmp_path / "explorer.mutant"
    (tmp_path / "explorer.mutant.c").write_text(mutate(mutation))
    folder = build.relative_to(ROOT) if build.is_relative_to(ROOT) else build
    subprocess.run(["make", "-s", f"BUILD={folder}", program], cwd=ROOT, check=True)

    # A mutation may break other promises too, and which of them comes first changes with the source.
    verdict = first_verdict(program, 1)
    while not re.fullmatch(mutation.breaks, verdict[2]):
        verdict = first_verdict(program, int(verdict[1]) + 1)
    print(verdict[0])

    replay = subprocess.run([program, "--from", verdict[1], "--story"], capture_output=True, text=True)
    assert verdict[0] in replay.stdout
