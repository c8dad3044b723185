#include <inttypes.h>
#include <string.h>

#include "retain/damage.h"
#include "retain/erase.h"
#include "retain/listing.h"
#include "retain/litter.h"
#include "retain/retain.h"

#define SWEEP_PERIOD_MS INT64_C(3600000)

struct pruning {
    s3ckpt_root *root;
    struct rules rules;
    struct inventory inventory;
    struct outcome outcome;
    struct buffer *warnings;
};

static struct pruning pruning_of(s3ckpt_root *root, const s3ckpt_policy *policy, struct buffer *warnings)
{
    return (struct pruning){
        .root = root,
        .rules = {.policy = policy, .name_template = root->name_template, .own_run = root->run_id},
        .outcome = {.policy = policy},
        .warnings = warnings};
}

static s3ckpt_status take_stock(struct pruning *pruning, const struct scope *scope, const struct call *call)
{
    struct store *store = pruning->root->store;
    TRY(inventory_take(pruning->root, scope, &pruning->inventory, pruning->warnings, call));
    pruning->rules.now_ms = store->ops->now_ms(store);
    pruning->rules.sweep = pruning->inventory.uploads_known;
    return S3CKPT_OK;
}

/* Examines the wanted slots and plans, until the plan rests on no slot that is wanted but unexamined. */
static s3ckpt_status settle_plan(struct pruning *pruning, bool (*wanted)(const struct slot *slot),
                                 const struct call *call)
{
    const s3ckpt_policy *policy = pruning->rules.policy;
    struct examination examination = {.metric = policy && policy->keep_best ? policy->metric : NULL,
                                      .wanted = wanted};
    for (size_t examined = 1; examined;) {
        TRY(plan_make(&pruning->inventory.slots, &pruning->rules, call->error));
        TRY(inventory_examine(pruning->root, &pruning->inventory, &examination, &examined, call));
    }
    return S3CKPT_OK;
}

static size_t count_saves(const struct pruning *pruning, enum verdict from, enum verdict to)
{
    size_t count = 0;
    for (size_t s = 0; s < pruning->inventory.slots.count; s++) {
        const struct slot *slot = &pruning->inventory.slots.items[s];
        for (size_t i = 0; i < slot->saves.count; i++)
            count += slot->saves.items[i].verdict >= from && slot->saves.items[i].verdict <= to;
    }
    return count;
}

/* What is no news is left out of most commits' warnings. */
static void warn_about_slot(const struct pruning *pruning, const struct slot *slot, bool in_full)
{
    struct log *log = &pruning->root->log;
    const struct save *head = slot_head(slot);
    const char *committed = pruning->rules.committed;
    bool fresh = committed && strcmp(slot->name, committed) == 0;
    if (!head)
        return;
    if (head->verdict == KEEP_UNSOUND && (in_full || fresh))
        log_warn(log, pruning->warnings,
                 "%s is left as it is, and does not count as a checkpoint to keep: %s", slot->name,
                 head->problem);
    if (head->verdict == DROP_OLD && slot->foreign)
        log_warn(log, pruning->warnings,
                 "%s/ holds %zu object%s that s3ckpt did not write; such objects are left", slot->name,
                 slot->foreign, slot->foreign == 1 ? "" : "s");
    if (slot->pinned && slot->saves.count > 1 && slot->saves.items[1].soundness != SAVE_UNFINISHED &&
        (in_full || fresh))
        log_warn(
            log, pruning->warnings,
            "%s was replaced as it was being pinned; the earlier save %s stays stored until it is unpinned",
            slot->name, slot->saves.items[1].id.save);
}

static void warn_about_plan(struct pruning *pruning, bool in_full)
{
    struct log *log = &pruning->root->log;
    for (size_t i = 0; i < pruning->inventory.slots.count; i++)
        warn_about_slot(pruning, &pruning->inventory.slots.items[i], in_full);
    if (pruning->rules.policy && count_saves(pruning, KEEP_UNRANKED, KEEP_UNRANKED))
        log_warn(
            log, pruning->warnings,
            "no checkpoint's metadata has a number \"%s\", so all are kept; check the name of the metric",
            pruning->rules.policy->metric);
}

/* Called after deleting, since a store may show that it keeps versions only in its replies to writes. */
static void warn_about_versions(struct pruning *pruning, bool in_full, const struct call *call)
{
    struct store *store = pruning->root->store;
    struct log *log = &pruning->root->log;
    pruning->outcome.keeps_versions =
        in_full && count_saves(pruning, DROP_OLD, DROP_ASKED) &&
        store->ops->keeps_versions(store, &(struct call){call->cancel, call->traffic, NULL});
    if (pruning->outcome.keeps_versions)
        log_warn(log, pruning->warnings,
                 "the bucket of %s keeps versions, so deleting frees nothing; a lifecycle rule with "
                 "NoncurrentVersionExpiration and ExpiredObjectDeleteMarker frees the space",
                 store->url);
}

static void write_remembered_flags(const struct pruning *pruning, const struct call *call)
{
    for (size_t i = 0; i < pruning->inventory.slots.count; i++) {
        const struct slot *slot = &pruning->inventory.slots.items[i];
        const struct save *head = slot_head(slot);
        if (head && damage_is_remembered(pruning->root, slot->name, head->id.save))
            damage_write(pruning->root, slot->name, head->id.save, call);
    }
}

static s3ckpt_status execute(struct pruning *pruning, bool tidy, const struct call *call)
{
    s3ckpt_status status = erase_dropped(pruning->root, &pruning->inventory.slots, call);
    warn_about_versions(pruning, tidy, call);
    TRY(status);
    write_remembered_flags(pruning, call);
    if (!tidy)
        return S3CKPT_OK;
    struct rules rules = pruning->rules;
    rules.sweep = true; /* a note's age does not depend on open uploads */
    return litter_sweep(pruning->root->store, &pruning->inventory.strays, &rules, call);
}

static s3ckpt_status choose_policy(const s3ckpt_root *root, const s3ckpt_policy *given, s3ckpt_policy *policy,
                                   s3ckpt_error *error)
{
    if (!given && !root->options.policy)
        return fail(error, S3CKPT_INVALID,
                    "there is no policy to prune by; pass one, or open the root with `keep`");
    TRY(options_copy(policy, sizeof *policy, given ? given : root->options.policy, "s3ckpt_policy", error));
    return retain_check_policy(policy, error);
}

s3ckpt_status s3ckpt_prune(s3ckpt_root *root, const s3ckpt_policy *policy, bool dry_run,
                           s3ckpt_listing **listing, s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call = {.cancel = &cancel, .error = error};
    s3ckpt_policy chosen;
    if (listing)
        *listing = NULL;
    TRY(root_enter(root, &cancel, error));
    TRY(choose_policy(root, policy, &chosen, error));

    store_check_clock(root->store);
    struct buffer warnings = {0};
    struct pruning pruning = pruning_of(root, &chosen, &warnings);
    pruning.outcome.dry_run = dry_run;
    s3ckpt_status status =
        take_stock(&pruning, &(struct scope){.series = true, .others = true, .uploads = true}, &call);
    if (!status)
        status = settle_plan(&pruning, NULL, &call);
    if (!status) {
        warn_about_plan(&pruning, true);
        if (dry_run)
            warn_about_versions(&pruning, true, &call);
        else
            status = execute(&pruning, true, &call);
        s3ckpt_status made = listing ? listing_make(listing, root->name_template, &pruning.inventory,
                                                    &warnings, &pruning.outcome, status ? NULL : error)
                                     : S3CKPT_OK;
        status = status ? status : made;
    }
    inventory_free(&pruning.inventory);
    buffer_free(&warnings);
    return status;
}

/* Whether there is more in the slot than one checkpoint. */
static bool is_untidy(const struct slot *slot)
{
    return slot->saves.count > (slot_head(slot) ? 1 : 0);
}

static bool decides_plan(const struct slot *slot)
{
    const struct save *head = slot_head(slot);
    return is_untidy(slot) || (head && (head->relied_on || save_is_dropped(head)));
}

/*
 * A sweep lists far more than the series. So it follows only a launch's first commit, and the first of each
 * hour, or of each grace period if that is shorter.
 */
static bool sweep_is_due(const struct pruning *pruning)
{
    const struct save *fresh = NULL, *before = NULL;
    for (size_t i = 0; i < pruning->inventory.slots.count; i++) {
        const struct slot *slot = &pruning->inventory.slots.items[i];
        const struct save *head = slot_head(slot);
        if (strcmp(slot->name, pruning->rules.committed) == 0)
            fresh = head;
        else if (head && same_run(head->id.save, pruning->rules.own_run) &&
                 (!before || head->manifest_ms > before->manifest_ms))
            before = head;
    }
    int64_t period_ms = MIN(SWEEP_PERIOD_MS, policy_grace_ms(pruning->rules.policy));
    return !fresh || !before || !period_ms ||
           fresh->manifest_ms / period_ms != before->manifest_ms / period_ms;
}

static s3ckpt_status follow_commit(struct pruning *pruning, const struct call *call)
{
    const s3ckpt_policy *policy = pruning->rules.policy;
    struct scope scope = {.series = policy != NULL, .name = pruning->rules.committed};
    TRY(take_stock(pruning, &scope, call));
    bool sweep = policy && sweep_is_due(pruning);
    if (sweep) {
        scope.others = scope.uploads = true;
        TRY(take_stock(pruning, &scope, call));
    }
    TRY(settle_plan(pruning, !policy ? is_untidy : policy->keep_best ? NULL : decides_plan, call));
    warn_about_plan(pruning, sweep);
    return execute(pruning, sweep, call);
}

s3ckpt_status retain_after_commit(s3ckpt_root *root, const char *name, struct buffer *warnings,
                                  const struct call *call)
{
    struct pruning pruning = pruning_of(root, root->options.policy, warnings);
    pruning.rules.committed = name;
    s3ckpt_status status = follow_commit(&pruning, call);
    inventory_free(&pruning.inventory);
    return status;
}

static uint64_t count_freed_bytes(const struct pruning *pruning)
{
    uint64_t bytes = 0;
    for (size_t s = 0; s < pruning->inventory.slots.count; s++) {
        const struct slot *slot = &pruning->inventory.slots.items[s];
        for (size_t i = 0; i < slot->saves.count; i++)
            if (slot->saves.items[i].erased && slot->saves.items[i].verdict != DROP_ABANDONED)
                bytes += slot->saves.items[i].bytes;
    }
    return pruning->outcome.keeps_versions ? 0 : bytes;
}

static s3ckpt_status make_room(struct pruning *pruning, const char *name, const struct call *call)
{
    bool all = pruning->rules.policy != NULL;
    store_check_clock(pruning->root->store);
    TRY(take_stock(pruning, &(struct scope){.series = all, .others = all, .uploads = true, .name = name},
                   call));
    TRY(settle_plan(pruning, all && pruning->rules.policy->keep_best ? NULL : decides_plan, call));
    warn_about_plan(pruning, all);
    return execute(pruning, all, call);
}

void retain_after_full(s3ckpt_root *root, const char *name, const char *abandoned, s3ckpt_error *failure,
                       struct cancel *cancel)
{
    s3ckpt_error error;
    struct buffer warnings = {0};
    struct pruning pruning = pruning_of(root, root->options.policy, &warnings);
    pruning.rules.abandoned = abandoned;
    /* Until it has a checkpoint of its own, a run depends on the one that it went back to. */
    if (root->restored_name[0] && atomic_load(&root->highest_step) == S3CKPT_NO_STEP)
        pruning.rules.committed = root->restored_name;
    s3ckpt_status status = make_room(&pruning, name, &(struct call){.cancel = cancel, .error = &error});
    uint64_t freed = count_freed_bytes(&pruning);
    const char *stop = failure->message[strlen(failure->message) - 1] == '.' ? "" : ".";
    if (status)
        error_append(failure, "%s Pruning to make room failed too: %s", stop, error.message);
    else if (freed)
        error_append(failure, "%s Pruning has since freed %" PRIu64 " bytes, so the next save may fit", stop,
                     freed);
    else if (root->options.policy)
        error_append(
            failure,
            "%s Pruning freed nothing; the store needs room for one checkpoint more than the policy keeps",
            stop);
    inventory_free(&pruning.inventory);
    buffer_free(&warnings);
}
