#include "test/explorer/model.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "test/explorer/dice.h"
#include "test/explorer/eras.h"
#include "test/explorer/history.h"
#include "test/explorer/scheduler.h"

/* A listing's times, and a client's idea of the store's clock, may each be out by a second. */
#define CLOCK_SLACK_SECONDS 3.0
/* Deleters that cannot delete must not pile marks on a save. Those that run at once may each add one. */
enum { MOST_MARKS = 10 };

static ARRAY(struct attempt *) attempts;
static ARRAY(struct reading *) readings;
static double last_unpinned_at;
static struct place highest_success;
static bool harmed; /* by `rm` or by damage, after which any checkpoint may rightly be gone */

void model_reset(void)
{
    attempts.count = readings.count = 0;
    last_unpinned_at = -1;
    highest_success = (struct place){0};
    harmed = false;
    ledger_reset();
    eras_reset();
}

static void show_readers(void)
{
    struct place top = ledger_top();
    bool damage = false;
    for (size_t i = 0; i < ledger.saves.count; i++) {
        const struct save *save = ledger.saves.items[i];
        damage |= save->is_head && (save->missing || save->rotten);
    }
    for (size_t i = 0; i < readings.count; i++) {
        struct reading *reading = readings.items[i];
        if (!reading->ended && place_below(top, reading->least_top))
            reading->least_top = top;
        reading->saw_damage |= damage;
    }
}

static void take_in(struct object *object)
{
    ledger_update(object);
    if (object->save && object->save->manifest)
        show_readers();
}

/* Each delete is also judged by its own policy, but deletes that are each right may be wrong together. */
static void check_nothing_lost(void)
{
    bool kept = harmed || !highest_success.timeline;
    for (size_t i = 0; i < ledger.saves.count && !kept; i++) {
        const struct save *save = ledger.saves.items[i];
        kept = save->manifest && save->manifest->present && !save->missing &&
               !place_below(save->place, highest_success);
    }
    if (!kept)
        history_fail("no progress is lost", "step %" PRId64 " was saved, but nothing as late is left",
                     highest_success.step);
}

static void tell_change(const char *verb, const struct object *object, const struct sender *sender)
{
    enum role role = ledger_role(object->key);
    history_tell(role == ROLE_CONTENT || role == ROLE_OTHER ? DETAIL_REQUESTS : DETAIL_STORY,
                 "%s %s for %s%s", verb, object->key, sender->process->name, sender->late ? ", late" : "");
}

/* ---- Writes ---- */

static void check_commit(struct save *save, const struct save *before)
{
    const char *number = strstr(save->manifest->data, "\"attempt\":");
    struct attempt *attempt = number ? model_attempt(strtol(strchr(number, ':') + 1, NULL, 10)) : NULL;
    if (!attempt || attempt->save || strcmp(attempt->name, save->name) != 0)
        abort();
    attempt->save = save;
    save->attempt = attempt;
    history.commits++;
    if (attempt->failed && save->stands)
        history_fail("failure is true", "save %d of %s was said to have failed, and is now committed",
                     attempt->number, save->name);
    eras_check_commit(save);

    /* Of two saves that overlap in time, either may win. */
    if (!before || before->landed_at > attempt->began || !before->attempt->succeeded || !save->is_head)
        return;
    if (!attempt->replaces && save->place.timeline <= before->place.timeline)
        history_fail("no silent overwrite", "save %d took the place of %s, unasked", attempt->number,
                     save->name);
    if (save->place.timeline < before->place.timeline)
        history_fail("the later rewind wins", "save %d of an abandoned timeline took the place of %s",
                     attempt->number, save->name);
}

void model_stored(struct object *object, bool differs, const struct sender *sender)
{
    enum role role = ledger_role(object->key);
    bool commits = role == ROLE_MANIFEST && !object->save;
    char name[32];
    text_print(name, sizeof name, "%.*s", (int)strcspn(object->key, "/"), object->key);
    const struct save *before = commits ? ledger_head(name) : NULL;
    tell_change("stores", object, sender);
    take_in(object);
    if (differs && (role == ROLE_MANIFEST || role == ROLE_CONTENT))
        history_fail("one content for a key", "%s was written again with other bytes", object->key);
    object->stored_at = scheduler_now();
    object->stored_by = sender->process;
    if (role == ROLE_MARK && object->save->marks > MOST_MARKS && !history.conditions.repeat)
        history_fail("marks stay bounded", "a save of %s has %d marks", name, object->save->marks);
    if (commits)
        check_commit(object->save, before && before->stood_until >= scheduler_now() ? before : NULL);
    if (commits && !sender->late)
        sender->process->intent.since = scheduler_now(); /* a trainer prunes after its commit */
}

/* ---- Deletes ---- */

static bool is_higher(const struct save *a, const struct save *b)
{
    return place_below(b->place, a->place);
}

static bool is_better(const struct save *a, const struct save *b)
{
    return a->attempt->loss < b->attempt->loss || (a->attempt->loss == b->attempt->loss && is_higher(a, b));
}

/* The checkpoints that a pruner could have seen standing, and that outrank its victim. */
static int64_t count_rivals(const struct save *victim, double since,
                            bool (*outranks)(const struct save *, const struct save *))
{
    int64_t count = 0;
    for (size_t i = 0; i < ledger.saves.count; i++) {
        const struct save *save = ledger.saves.items[i];
        count += save->stood_until > 0 && save->stood_until >= since && save->place.timeline &&
                 outranks(save, victim);
    }
    return count;
}

/* The rule of the deleter's policy that keeps this checkpoint, or NULL. */
static const char *rule_that_keeps(const struct save *save, const struct intent *intent)
{
    const s3ckpt_policy *policy = &intent->policy;
    if (intent->errand == ERRAND_REMOVE && strcmp(intent->name, save->name) == 0)
        return NULL;
    if (intent->errand != ERRAND_PRUNE || !policy->keep)
        return "nobody asked for that";
    if (!save->place.timeline)
        return "it is a named checkpoint";
    if (count_rivals(save, intent->since, is_higher) < policy->keep)
        return "too few whole checkpoints are above it";
    if (count_rivals(save, intent->since, is_better) < policy->keep_best)
        return "it is among the best";
    if (policy->keep_every && save->place.step % policy->keep_every == 0)
        return "keep_every keeps it";
    if (!history.conditions.silent_clock &&
        scheduler_now() - save->attempt->began < policy->keep_within - CLOCK_SLACK_SECONDS)
        return "keep_within keeps it";
    return NULL;
}

static void release_pin(const struct object *pin)
{
    last_unpinned_at = scheduler_now();
    for (size_t i = 0; i < ledger.saves.count; i++) {
        struct save *save = ledger.saves.items[i];
        save->pinned &= strncmp(pin->key, save->name, strlen(save->name)) != 0;
    }
}

/*
 * Whatever a deleter was told, it must leave what another checkpoint needs. Where it cannot write marks, it
 * may notice that only once the base's manifest is gone.
 */
static void check_dependents(const struct object *object, const struct sender *sender, bool marked)
{
    const struct save *base = object->save;
    if (!strstr(object->key, "/data/") && !(ledger_role(object->key) == ROLE_MANIFEST && marked))
        return;
    for (size_t i = 0; i < ledger.saves.count; i++) {
        struct save *save = ledger.saves.items[i];
        /* A manifest that is sent twice may come back after its deletion. */
        if (!ledger_needs(save, base) || (save->manifest_was_deleted && !save->pinned) || base->own.missing)
            continue;
        /* What a damaged manifest needs can only be guessed, and only from the base's manifest. */
        if (save->manifest->damage && (base->manifest->damage || object == base->manifest))
            continue;
        if (save->attempt->succeeded)
            history_fail("a base outlives its dependents", "%s deleted %s, which %s needs",
                         sender->process->name, object->key, save->name);
        save->swept_by = sender->process->name;
    }
}

/* A deleter must see a hold that was there before it began. It deletes those that have expired first. */
static void check_holds(const struct object *manifest, const struct sender *sender)
{
    char start[128];
    text_print(start, sizeof start, "%s/hold-%s", manifest->save->name, manifest->save->id);
    for (size_t i = bucket_seek(start); i < bucket.objects.count; i++) {
        const struct object *hold = bucket.objects.items[i];
        if (strncmp(hold->key, start, strlen(start)) != 0)
            break;
        if (hold->present && hold->stored_at < sender->intent.since && !sender->late &&
            manifest->save->attempt->succeeded)
            history_fail("a hold holds", "%s deleted %s, which is held", sender->process->name,
                         manifest->key);
    }
}

/* The last manifest of a name that goes must be its highest, or a checkpoint that was replaced comes back. */
static void check_uncovered(const struct save *deleted, const struct sender *sender)
{
    const struct save *head = ledger_head(deleted->name);
    if (head && head->generation < deleted->generation && deleted->attempt->succeeded &&
        !head->manifest_was_deleted && head->landed_at < deleted->landed_at &&
        head->landed_at < sender->intent.since && !sender->late)
        history_fail("a replaced save stays replaced", "%s uncovered an earlier save of %s",
                     sender->process->name, head->name);
}

void model_revived(const struct object *object)
{
    object->save->revived |= ledger_role(object->key) == ROLE_CONTENT && !object->save->manifest;
}

void model_deleted(struct object *object, const struct sender *sender)
{
    enum role role = ledger_role(object->key);
    struct save *save = object->save;
    const char *deleter = sender->process->name;
    bool stood = save && save->stands;
    tell_change("deletes", object, sender);
    /* A grace period that is shorter than a stall may sweep a save twice, the second time after its commit.
     */
    if (save && role != ROLE_MARK && save->revived && save->manifest &&
        sender->intent.since < save->landed_at) {
        object->damage = DAMAGE_SHORTENED;
        model_damaged(object);
        return;
    }
    if (save)
        check_dependents(object, sender, save->marks);
    if (save && role == ROLE_MANIFEST)
        save->manifest_was_deleted = true;
    take_in(object);
    if (role == ROLE_PIN)
        release_pin(object);
    /* A process whose clock is days ahead, and is never corrected, takes a live mark for an expired one. */
    if (role == ROLE_MARK && !history_clocks_agree() && sender->process->clock_error > 3600 &&
        object->stored_by != sender->process)
        save->mark_was_misjudged = true;
    if (role == ROLE_MANIFEST) {
        check_holds(object, sender);
        check_uncovered(save, sender);
    }
    if (!save || role == ROLE_MARK)
        return;
    harmed |= sender->intent.errand == ERRAND_REMOVE;
    check_nothing_lost();
    /* Without a mark, a deleter sees a pin that came meanwhile only once it has deleted the manifest. */
    bool to_put_back = role == ROLE_MANIFEST && !save->marks && bucket.full_at > sender->intent.since &&
                       save->pinned_at > sender->intent.since;
    if (save->pinned && !to_put_back)
        history_fail("a pin holds", "%s deleted %s, which is pinned", deleter, object->key);
    if (!stood || save->rotten)
        return;
    const char *rule = rule_that_keeps(save, &sender->intent);
    /* A manifest may land while its save is being swept, as long as no rank then reports success. */
    if (rule && !save->attempt->succeeded)
        save->swept_by = deleter;
    else if (rule)
        history_fail("pruning keeps enough", "%s deleted %s, although %s", deleter, object->key, rule);
    else if (role == ROLE_CONTENT && save->attempt->succeeded && save->landed_at < sender->intent.since &&
             !sender->late && !history.conditions.repeat)
        history_fail("whole or absent", "%s deleted %s before the manifest", deleter, object->key);
}

void model_damaged(struct object *object)
{
    harmed = true;
    take_in(object);
}

/* ---- Saves ---- */

struct attempt *model_save_begins(const char *name, int64_t step, bool replaces)
{
    struct attempt *attempt = NEW(struct attempt);
    *attempt = (struct attempt){.number = (int)attempts.count + 1,
                                .loss = dice_below(10),
                                .step = step,
                                .replaces = replaces,
                                .began = scheduler_now()};
    text_print(attempt->name, sizeof attempt->name, "%s", name);
    if (!array_push(&attempts, attempt))
        abort();
    return attempt;
}

struct attempt *model_attempt(int64_t number)
{
    return number >= 1 && (size_t)number <= attempts.count ? attempts.items[number - 1] : NULL;
}

static bool is_being_deleted(const struct save *save)
{
    bool marked = save->marks;
    for (int i = 0; i < save->need_count; i++)
        marked |= save->needs[i]->marks || !save->needs[i]->manifest->present;
    return marked;
}

void model_save_ended(struct attempt *attempt, s3ckpt_status status, const s3ckpt_report *report)
{
    const struct save *save = attempt->save;
    /* A save that lost a race for its name may have been the checkpoint for a moment. */
    if (status == S3CKPT_IN_DOUBT || status == S3CKPT_EXISTS || (!status && report->skipped))
        return;
    *(status ? &attempt->failed : &attempt->succeeded) = true;
    if (status && save && save->stands && !is_being_deleted(save))
        history_fail("failure is true", "save %d of %s failed with \"%s\", but is committed", attempt->number,
                     attempt->name, s3ckpt_status_name(status));
    if (!status && (!save || (!save->stood_until && !save->rotten)))
        history_fail("success is true", "save %d of %s succeeded, but has never been a whole checkpoint",
                     attempt->number, attempt->name);
    else if (!status && save->swept_by && !save->mark_was_misjudged)
        history_fail("success is true", "save %d of %s succeeded, but %s has swept it", attempt->number,
                     attempt->name, save->swept_by);
    if (!status && save && place_below(highest_success, save->place))
        highest_success = save->place;
    check_nothing_lost();
}

/* ---- Restores ---- */

struct reading *model_restore_begins(int64_t step)
{
    struct reading *reading = NEW(struct reading);
    *reading = (struct reading){.step = step, .began = scheduler_now(), .least_top = ledger_top()};
    if (!array_push(&readings, reading))
        abort();
    show_readers();
    return reading;
}

void model_restore_ended(struct reading *reading, s3ckpt_status status, int64_t step,
                         const struct attempt *found, bool fell_back)
{
    bool latest = reading->step == S3CKPT_LATEST;
    reading->ended = true;
    if ((status == S3CKPT_DAMAGED || fell_back) && !reading->saw_damage)
        history_fail("whole or absent", "a restore met damage, but every checkpoint was whole");
    if (status == S3CKPT_NOT_FOUND && latest && reading->least_top.timeline)
        history_fail("never older than the latest", "a restore found nothing, but step %" PRId64 " was there",
                     reading->least_top.step);
    if (status)
        return;
    if (!found || !found->save || found->step != step || (!latest && !fell_back && step != reading->step))
        history_fail("a restore is true", "the memory does not hold a committed save of step %" PRId64, step);
    else if (latest && !fell_back && place_below(found->save->place, reading->least_top))
        history_fail("never older than the latest",
                     "a restore took %s, but the latest was never below step %" PRId64, found->name,
                     reading->least_top.step);
}

void model_damage_found(const struct attempt *attempt)
{
    attempt->save->known_damaged = attempt->save->rotten;
    ledger_rank();
    show_readers();
}

/* ---- Pins ---- */

struct pinning model_pin_begins(const char *name)
{
    const struct save *head = ledger_head(name);
    return (struct pinning){head && head->stands && head->attempt->succeeded ? head : NULL, scheduler_now()};
}

void model_pin_succeeded(struct pinning pinning, const char *name)
{
    struct save *head = ledger_head(name);
    /* A process whose clock is days ahead, and is never corrected, takes a live mark for an expired one. */
    if (!pinning.head || last_unpinned_at >= pinning.began || !history_clocks_agree())
        return;
    if (!head)
        history_fail("a pin holds", "%s was pinned, but is gone", name);
    if (head == pinning.head && !head->pinned) {
        head->pinned = true;
        head->pinned_at = scheduler_now();
    }
}
