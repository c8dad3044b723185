#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "format/policy.h"
#include "retain/dependents.h"
#include "retain/erase.h"
#include "retain/listing.h"
#include "retain/orphans.h"
#include "retain/recorded.h"
#include "retain/retain.h"
#include "root.h"
#include "series/damage.h"

#define SWEEP_PERIOD_MS INT64_C(3600000)

struct pruning {
    struct series *series;
    struct rules rules;
    struct inventory inventory;
    struct outcome outcome;
    struct buffer *warnings;           /* This is NULL if warnings are only logged. */
    const struct published *published; /* This is the commit that the prune follows, or NULL. */
};

static struct pruning pruning_of(struct series *series, const s3ckpt_policy *policy, struct buffer *warnings)
{
    return (struct pruning){
        .series = series,
        .rules = {.policy = policy, .name_template = series->name_template, .own_run = series->run_id},
        .outcome = {.policy = policy},
        .warnings = warnings};
}

static void pruning_free(struct pruning *pruning)
{
    inventory_free(&pruning->inventory);
}

static s3ckpt_status take_inventory(struct pruning *pruning, const struct scope *scope,
                                    const struct call *call)
{
    struct store *store = pruning->series->store;
    TRY(inventory_take(pruning->series, scope, &pruning->inventory, pruning->warnings, call));
    pruning->rules.now_ms = store->ops->now_ms(store);
    pruning->rules.sweep = pruning->inventory.uploads_known;
    return S3CKPT_OK;
}

static bool may_drop_a_base(const summary_list *folders)
{
    FOR_EACH (const struct folder_summary, summary, *folders)
        if (summary->examined && dependents_matter(summary))
            return true;
    return false;
}

/* Plans, examines the wanted folders and plans again, until no wanted folder is left unexamined. */
static s3ckpt_status settle_plan(struct pruning *pruning,
                                 bool (*wanted)(const struct folder_summary *summary),
                                 const struct call *call)
{
    const s3ckpt_policy *policy = pruning->rules.policy;
    struct examination examination = {.metric = policy && policy->keep_best ? policy->metric : NULL,
                                      .published = pruning->published,
                                      .wanted = wanted};
    for (size_t examined = 1; examined;) {
        TRY(plan_make(&pruning->inventory.folders, &pruning->rules, call->error));
        if (may_drop_a_base(&pruning->inventory.folders))
            examination.wanted = NULL;
        TRY(inventory_examine(pruning->series, &pruning->inventory, &examination, &examined, call));
    }
    return S3CKPT_OK;
}

static size_t count_saves(const struct pruning *pruning, enum verdict from, enum verdict to)
{
    size_t count = 0;
    FOR_EACH (const struct folder_summary, summary, pruning->inventory.folders)
        FOR_EACH (const struct save, save, summary->saves)
            count += save->verdict >= from && save->verdict <= to;
    return count;
}

/* Lasting problems are only warned of with `in_full`, so that they do not follow every commit. */
static void warn_about_folder(const struct pruning *pruning, const struct folder_summary *summary,
                              bool in_full)
{
    struct log *log = pruning->series->log;
    const struct save *head = summary_head(summary);
    const char *committed = pruning->rules.committed;
    bool fresh = committed && strcmp(summary->name, committed) == 0;
    if (!head)
        return;
    if (head->verdict == KEEP_UNSOUND && (in_full || fresh))
        log_warn(log, pruning->warnings,
                 "%s is left as it is, and does not count as a checkpoint to keep: %s", summary->name,
                 head->problem);
    if (head->verdict == DROP_OLD && summary->foreign)
        log_warn(log, pruning->warnings,
                 "%s/ holds %zu object%s that s3ckpt did not write; such objects are left", summary->name,
                 summary->foreign, summary->foreign == 1 ? "" : "s");
    if (summary->pinned && summary->saves.count > 1 && summary->saves.items[1].soundness != SAVE_UNFINISHED &&
        (in_full || fresh))
        log_warn(
            log, pruning->warnings,
            "%s was replaced as it was being pinned; the earlier save %s stays stored until it is unpinned",
            summary->name, summary->saves.items[1].id.save);
}

static void warn_about_plan(struct pruning *pruning, bool in_full)
{
    struct log *log = pruning->series->log;
    for (size_t i = 0; i < pruning->inventory.folders.count; i++)
        warn_about_folder(pruning, &pruning->inventory.folders.items[i], in_full);
    if (pruning->rules.policy && count_saves(pruning, KEEP_UNRANKED, KEEP_UNRANKED))
        log_warn(
            log, pruning->warnings,
            "no checkpoint's metadata has a number \"%s\", so all are kept; check the name of the metric",
            pruning->rules.policy->metric);
}

/* Call this after deleting, since a store may show that it keeps versions only in its replies to writes. */
static void warn_about_versions(struct pruning *pruning, bool in_full, const struct call *call)
{
    struct store *store = pruning->series->store;
    struct log *log = pruning->series->log;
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
    FOR_EACH (const struct folder_summary, summary, pruning->inventory.folders) {
        const struct save *head = summary_head(summary);
        if (head && damage_is_remembered(pruning->series, summary->name, head->id.save))
            damage_write(pruning->series, summary->name, head->id.save, call);
    }
}

static s3ckpt_status delete_dropped(struct pruning *pruning, bool in_full, const struct call *call)
{
    s3ckpt_status status = erase_dropped(pruning->series, &pruning->inventory.folders, call);
    warn_about_versions(pruning, in_full, call);
    TRY(status);
    write_remembered_flags(pruning, call);
    return S3CKPT_OK;
}

static s3ckpt_status execute(struct pruning *pruning, bool tidy, const struct call *call)
{
    TRY(delete_dropped(pruning, tidy, call));
    if (!tidy)
        return S3CKPT_OK;
    struct rules rules = pruning->rules;
    rules.sweep = true; /* Notes can be swept even if uploads could not be listed. */
    TRY(orphans_sweep_uploads(pruning->series->store, &pruning->inventory.orphans, &rules, call));
    return orphans_sweep_notes(pruning->series->store, &rules, call);
}

static s3ckpt_status choose_policy(const struct series *series, const s3ckpt_policy *given,
                                   s3ckpt_policy *policy, s3ckpt_error *error)
{
    if (!given && !series->policy)
        return fail(error, S3CKPT_INVALID,
                    "there is no policy to prune by; pass one, or open the root with `keep`");
    TRY(options_copy(policy, sizeof *policy, given ? given : series->policy, "s3ckpt_policy", error));
    return policy_check(policy, error);
}

static s3ckpt_status survey_root(struct pruning *pruning, const struct call *call)
{
    struct series *series = pruning->series;
    store_check_clock(series->store);
    TRY(take_inventory(pruning, &(struct scope){.series = true, .others = true, .uploads = true}, call));
    TRY(settle_plan(pruning, NULL, call));
    if (inventory_is_empty(&pruning->inventory))
        log_warn(
            series->log, pruning->warnings,
            "there are no checkpoints in %s; check the URL, or if the runs lie below it, use --recursive",
            series->store->url);
    return S3CKPT_OK;
}

static s3ckpt_status make_listing(struct pruning *pruning, s3ckpt_listing **listing, s3ckpt_error *error)
{
    return listing ? listing_make(listing, pruning->series->name_template, &pruning->inventory,
                                  pruning->warnings, &pruning->outcome, error)
                   : S3CKPT_OK;
}

static s3ckpt_status carry_out(struct pruning *pruning, bool dry_run, s3ckpt_listing **listing,
                               const struct call *call)
{
    pruning->outcome.dry_run = dry_run;
    warn_about_plan(pruning, true);
    if (dry_run)
        warn_about_versions(pruning, true, call);
    s3ckpt_status status = dry_run ? S3CKPT_OK : execute(pruning, true, call);
    s3ckpt_status made = make_listing(pruning, listing, status ? NULL : call->error);
    return status ? status : made;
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
    struct series *series = &root->series;
    TRY(choose_policy(series, policy, &chosen, error));

    SCOPED(buffer_free) struct buffer warnings = {0};
    SCOPED(pruning_free) struct pruning pruning = pruning_of(series, &chosen, &warnings);
    TRY(survey_root(&pruning, &call));
    TRY(recorded_compare(series, &pruning.inventory, &pruning.rules, &warnings, error));
    return carry_out(&pruning, dry_run, listing, &call);
}

s3ckpt_status s3ckpt_prune_as_recorded(s3ckpt_root *root, double grace_seconds, bool dry_run,
                                       s3ckpt_listing **listing, s3ckpt_error *error)
{
    struct cancel cancel;
    struct call call = {.cancel = &cancel, .error = error};
    if (listing)
        *listing = NULL;
    TRY(root_enter(root, &cancel, error));
    TRY(policy_check(&S3CKPT_POLICY(.keep = 1, .grace_seconds = grace_seconds), error));

    s3ckpt_policy policy;
    SCOPED(buffer_free) struct buffer warnings = {0};
    SCOPED(pruning_free) struct pruning pruning = pruning_of(&root->series, NULL, &warnings);
    TRY(survey_root(&pruning, &call));
    if (!recorded_policy(&root->series, &pruning.inventory, &policy, &warnings))
        return make_listing(&pruning, listing, error);
    /* A trainer can afford a short grace period, since it knows which saves in flight are its own. */
    policy.grace_seconds =
        grace_seconds != 0 ? grace_seconds : fmax(policy.grace_seconds, DEFAULT_GRACE_SECONDS);
    pruning.rules.policy = pruning.outcome.policy = &policy;
    TRY(recorded_plan(&pruning.inventory, &pruning.rules, error));
    return carry_out(&pruning, dry_run, listing, &call);
}

/* True if the folder holds any save other than its checkpoint. */
static bool is_untidy(const struct folder_summary *summary)
{
    return summary->saves.count > (summary_head(summary) ? 1 : 0);
}

/* The new commit is read too, since a listing dates it only to the second, which earlier ones may share. */
static bool decides_plan(const struct folder_summary *summary)
{
    const struct save *head = summary_head(summary);
    return is_untidy(summary) ||
           (head && (head->relied_on || head->verdict == KEEP_LATEST_COMMIT || save_is_dropped(head)));
}

/*
 * A sweep lists far more than the series. So it follows only a launch's first commit, and the first of each
 * hour, or of each grace period if that is shorter.
 */
static bool sweep_is_due(const struct pruning *pruning)
{
    const struct save *fresh = NULL, *before = NULL;
    FOR_EACH (const struct folder_summary, summary, pruning->inventory.folders) {
        const struct save *head = summary_head(summary);
        if (strcmp(summary->name, pruning->rules.committed) == 0)
            fresh = head;
        else if (head && same_run(head->id.save, pruning->rules.own_run) &&
                 (!before || head->manifest_ms > before->manifest_ms))
            before = head;
    }
    int64_t period_ms = MIN(SWEEP_PERIOD_MS, policy_grace_ms(pruning->rules.policy));
    return !fresh || !before || !period_ms ||
           fresh->manifest_ms / period_ms != before->manifest_ms / period_ms;
}

s3ckpt_status retain_after_commit(struct series *series, const char *name, const struct published *published,
                                  bool *sweep, struct buffer *warnings, const struct call *call)
{
    SCOPED(pruning_free) struct pruning pruning = pruning_of(series, series->policy, warnings);
    pruning.rules.committed = name;
    pruning.published = published;
    *sweep = false;
    const s3ckpt_policy *policy = series->policy;
    struct scope scope = {
        .series = policy != NULL, .name = name, .listed = published ? &published->folder : NULL};
    TRY(take_inventory(&pruning, &scope, call));
    *sweep = policy && sweep_is_due(&pruning);
    TRY(settle_plan(&pruning, !policy ? is_untidy : policy->keep_best ? NULL : decides_plan, call));
    warn_about_plan(&pruning, *sweep);
    return delete_dropped(&pruning, *sweep, call);
}

s3ckpt_status retain_sweep(struct series *series, const struct call *call)
{
    SCOPED(pruning_free) struct pruning pruning = pruning_of(series, series->policy, NULL);
    pruning.rules.sweep_only = true;
    TRY(take_inventory(&pruning, &(struct scope){.series = true, .others = true, .uploads = true}, call));
    TRY(settle_plan(&pruning, is_untidy, call));
    return execute(&pruning, true, call);
}

static uint64_t count_freed_bytes(const struct pruning *pruning)
{
    uint64_t bytes = 0;
    FOR_EACH (const struct folder_summary, summary, pruning->inventory.folders)
        FOR_EACH (const struct save, save, summary->saves)
            if (save->erased && save->verdict != DROP_ABANDONED)
                bytes += save->bytes;
    return pruning->outcome.keeps_versions ? 0 : bytes;
}

static s3ckpt_status make_room(struct pruning *pruning, const char *name, const struct call *call)
{
    bool all = pruning->rules.policy != NULL;
    store_check_clock(pruning->series->store);
    TRY(take_inventory(pruning, &(struct scope){.series = all, .others = all, .uploads = true, .name = name},
                       call));
    TRY(settle_plan(pruning, all && pruning->rules.policy->keep_best ? NULL : decides_plan, call));
    warn_about_plan(pruning, all);
    return execute(pruning, all, call);
}

void retain_after_full(struct series *series, const char *name, const char *abandoned, s3ckpt_error *failure,
                       struct cancel *cancel)
{
    s3ckpt_error error;
    SCOPED(pruning_free) struct pruning pruning = pruning_of(series, series->policy, NULL);
    pruning.rules.abandoned = abandoned;
    /* Until it has a checkpoint of its own, a run depends on the one that it went back to. */
    if (series->restored_name[0] && atomic_load(&series->highest_step) == S3CKPT_NO_STEP)
        pruning.rules.committed = series->restored_name;
    s3ckpt_status status = make_room(&pruning, name, &(struct call){.cancel = cancel, .error = &error});
    uint64_t freed = count_freed_bytes(&pruning);
    const char *stop = failure->message[strlen(failure->message) - 1] == '.' ? "" : ".";
    if (status)
        error_append(failure, "%s Pruning to make room failed too: %s", stop, error.message);
    else if (freed)
        error_append(failure, "%s Pruning has since freed %" PRIu64 " bytes, so the next save may fit", stop,
                     freed);
    else if (series->policy)
        error_append(
            failure,
            "%s Pruning freed nothing; the store needs room for one checkpoint more than the policy keeps",
            stop);
}
