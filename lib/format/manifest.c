#include "format/manifest.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "codec/crc32c.h"
#include "format/limits.h"
#include "format/policy.h"

#define SEAL_START ",\n  \"crc32c\": \""
#define SEAL_FORMAT SEAL_START "%08" PRIx32 "\"\n}\n"
#define SEAL_SIZE (sizeof SEAL_START - 1 + 8 + 4)
#define METADATA_DEPTH 32

static int append_json(const char *text, size_t size, void *user)
{
    struct buffer *out = user;
    buffer_append(out, text, size);
    return out->failed ? -1 : 0;
}

static bool nests_within(json_t *value, int depth) // NOLINT(misc-no-recursion): bounded by depth
{
    const char *key;
    size_t index;
    json_t *child;
    bool within = depth > 0 || !(json_is_object(value) || json_is_array(value));
    json_object_foreach(value, key, child) within = within && nests_within(child, depth - 1);
    json_array_foreach(value, index, child) within = within && nests_within(child, depth - 1);
    return within;
}

s3ckpt_status metadata_check(const char *metadata, s3ckpt_error *error)
{
    if (strlen(metadata) > LIMIT_METADATA)
        return fail(error, S3CKPT_INVALID, "the metadata takes over 64 KiB; save it as an entry");
    json_error_t problem;
    json_auto_t *parsed = json_loads(metadata, 0, &problem);
    if (!parsed)
        return fail(error, S3CKPT_INVALID, "the metadata is not JSON: %s", problem.text);
    if (!json_is_object(parsed) || !nests_within(parsed, METADATA_DEPTH))
        return fail(error, S3CKPT_INVALID, "the metadata must be a JSON object, at most %d deep",
                    METADATA_DEPTH);
    return S3CKPT_OK;
}

static json_t *feature_list(unsigned features)
{
    json_t *list = json_array();
    for (enum feature feature = 0; feature < FEATURE_COUNT; feature++) {
        if ((features & FEATURE_BIT(feature)) &&
            json_array_append_new(list, json_string(feature_name(feature)))) {
            json_decref(list);
            return NULL;
        }
    }
    return list;
}

#define NEED_FIELDS "{ss ss sI sI sI}"

static json_t *need_array(const need_list *needs)
{
    json_auto_t *list = json_array();
    FOR_EACH (const struct need, need, *needs)
        if (json_array_append_new(list, json_pack(NEED_FIELDS, "name", need->name, "save", need->save,
                                                  "stored_bytes", (json_int_t)need->stored_bytes,
                                                  "chain_saves", (json_int_t)need->chain_saves, "chain_bytes",
                                                  (json_int_t)need->chain_bytes)))
            return NULL;
    return json_incref(list);
}

s3ckpt_status manifest_write(const struct manifest *manifest, struct buffer *out, s3ckpt_error *error)
{
    const s3ckpt_spread *upload = &manifest->upload_seconds;
    json_auto_t *metadata = json_loads(manifest->metadata ? manifest->metadata : "{}", 0, NULL);
    json_auto_t *features = feature_list(manifest->features);
    // clang-format off
    json_auto_t *record = json_pack(
        "{si sO ss ss sI sI sI ss si sI sI sI s{sI sI sI} s{sf sf sf sf sf sI} sO}",
        "format", FORMAT_VERSION,
        "requires", features,
        "name", manifest->name,
        "template", manifest->name_template,
        "step", (json_int_t)manifest->step,
        "timeline", (json_int_t)manifest->id.timeline,
        "generation", (json_int_t)manifest->id.generation,
        "save", manifest->id.save,
        "world_size", manifest->world_size,
        "committed_ms", (json_int_t)manifest->committed_ms,
        "bytes", (json_int_t)manifest->bytes,
        "stored_bytes", (json_int_t)manifest->stored_bytes,
        "catalog",
            "nonce", (json_int_t)manifest->catalog_nonce,
            "size", (json_int_t)manifest->catalog.size,
            "crc32c", (json_int_t)manifest->catalog.crc32c,
        "upload_seconds",
            "min", upload->min, "max", upload->max, "mean", upload->mean, "median", upload->median,
            "deviation", upload->deviation, "slowest_rank", (json_int_t)upload->slowest_rank,
        "metadata", metadata);
    // clang-format on
    if (manifest->policy && json_object_set_new(record, "policy", policy_to_json(manifest->policy)) != 0)
        return fail_memory(error);
    if (manifest_is_incremental(manifest) &&
        json_object_set_new(record, "needs", need_array(&manifest->needs)))
        return fail_memory(error);
    buffer_truncate(out, 0);
    bool dumped = record && json_dump_callback(record, append_json, out, JSON_INDENT(2)) == 0;
    if (!dumped || out->failed)
        return fail_memory(error);
    buffer_truncate(out, out->size - strlen("\n}"));
    buffer_print(out, SEAL_FORMAT, crc32c(0, out->data, out->size));
    return out->failed ? fail_memory(error) : S3CKPT_OK;
}

static s3ckpt_status check_version(json_t *record, struct manifest *manifest, s3ckpt_error *error)
{
    json_int_t format = json_integer_value(json_object_get(record, "format"));
    json_t *features = json_object_get(record, "requires");
    if (format > FORMAT_VERSION)
        return fail(error, S3CKPT_TOO_NEW,
                    "it has format %lld, and this build reads up to %d; upgrade s3ckpt", (long long)format,
                    FORMAT_VERSION);
    if (format < 1 || !json_is_array(features))
        return fail_malformed(error);
    for (size_t i = 0; i < json_array_size(features); i++) {
        const char *feature = json_string_value(json_array_get(features, i));
        TRY(features_add(&manifest->features, feature ? feature : "", error));
    }
    return S3CKPT_OK;
}

static bool names_agree(const struct manifest *manifest)
{
    int64_t step;
    if (!manifest->name_template[0])
        return manifest->id.timeline == 0 && manifest->step >= S3CKPT_NO_STEP;
    return manifest->id.timeline > 0 && template_check(manifest->name_template, NULL) == S3CKPT_OK &&
           name_to_step(manifest->name_template, manifest->name, &step) && step == manifest->step;
}

static s3ckpt_status read_fields(json_t *record, struct manifest *manifest, s3ckpt_error *error)
{
    const char *name, *name_template, *save;
    json_int_t step, timeline, generation, world, committed, bytes, stored, nonce, size, crc, slowest;
    s3ckpt_spread *upload = &manifest->upload_seconds;
    json_t *metadata;
    // clang-format off
    if (json_unpack(record, "{ss ss sI sI sI ss sI sI sI sI s{sI sI sI} s{sF sF sF sF sF sI} so}",
            "name", &name, "template", &name_template, "step", &step, "timeline", &timeline,
            "generation", &generation, "save", &save, "world_size", &world, "committed_ms", &committed,
            "bytes", &bytes, "stored_bytes", &stored,
            "catalog", "nonce", &nonce, "size", &size, "crc32c", &crc,
            "upload_seconds", "min", &upload->min, "max", &upload->max, "mean", &upload->mean,
                "median", &upload->median, "deviation", &upload->deviation, "slowest_rank", &slowest,
            "metadata", &metadata) != 0)
        return fail_malformed(error);
    // clang-format on
    manifest->step = step;
    manifest->id.timeline = timeline;
    manifest->id.generation = generation;
    manifest->world_size = (int)world;
    manifest->committed_ms = committed;
    manifest->bytes = (uint64_t)bytes;
    manifest->stored_bytes = (uint64_t)stored;
    manifest->catalog_nonce = (uint32_t)nonce;
    manifest->catalog = (struct frame){(uint64_t)size, (uint32_t)crc};
    upload->slowest_rank = (int)slowest;
    if (!text_print(manifest->name, NAME_SIZE, "%s", name) ||
        !text_print(manifest->name_template, NAME_SIZE, "%s", name_template) ||
        !text_print(manifest->id.save, SAVE_ID_SIZE, "%s", save) || !save_id_starts(save) ||
        !names_agree(manifest) || world < 1 || world > LIMIT_RANKS || committed < 0 || bytes < 0 ||
        slowest < 0 || slowest >= world || stored < 0 || size < 1 || (uint64_t)size > LIMIT_FRAME ||
        !json_is_object(metadata))
        return fail_malformed(error);

    struct buffer text = {0};
    if (json_dump_callback(metadata, append_json, &text, JSON_COMPACT) != 0 || text.failed) {
        buffer_free(&text);
        return fail_memory(error);
    }
    manifest->metadata = text.data;
    return S3CKPT_OK;
}

static s3ckpt_status read_policy(json_t *record, struct manifest *manifest, s3ckpt_error *error)
{
    json_t *recorded = json_object_get(record, "policy");
    s3ckpt_policy *policy;
    s3ckpt_status status = policy_from_json(recorded, &policy, error);
    manifest->policy = policy;
    manifest->has_policy = recorded != NULL;
    return status;
}

static bool read_need(json_t *record, struct need *need)
{
    const char *name, *save;
    json_int_t stored, saves, bytes;
    if (json_unpack(record, NEED_FIELDS, "name", &name, "save", &save, "stored_bytes", &stored, "chain_saves",
                    &saves, "chain_bytes", &bytes) != 0)
        return false;
    *need = (struct need){
        .stored_bytes = (uint64_t)stored, .chain_saves = (uint64_t)saves, .chain_bytes = (uint64_t)bytes};
    return text_print(need->name, NAME_SIZE, "%s", name) && save_id_valid(save) &&
           text_print(need->save, SAVE_ID_SIZE, "%s", save) && stored >= 0 && saves >= 1 && bytes >= stored;
}

static s3ckpt_status read_needs(json_t *list, struct manifest *manifest, s3ckpt_error *error)
{
    size_t count = json_array_size(list);
    if (!json_is_array(list) || count > LIMIT_BASES || !manifest->name_template[0])
        return fail_malformed(error);
    manifest->public_needs = allocate(count, sizeof *manifest->public_needs);
    if (!manifest->public_needs || !array_reserve(&manifest->needs, count))
        return fail_memory(error);
    for (int64_t step, before = -1; manifest->needs.count < count; before = step) {
        size_t i = manifest->needs.count++;
        struct need *need = &manifest->needs.items[i];
        if (!read_need(json_array_get(list, i), need) ||
            !name_to_step(manifest->name_template, need->name, &step) || step <= before ||
            step >= manifest->step)
            return fail_malformed(error);
        manifest->public_needs[i] = (s3ckpt_need){need->name, need->save};
    }
    return S3CKPT_OK;
}

s3ckpt_status manifest_parse(const char *text, size_t size, struct manifest *manifest, s3ckpt_error *error)
{
    *manifest = (struct manifest){0};
    if (size < SEAL_SIZE)
        return fail_malformed(error);
    size_t sealed = size - SEAL_SIZE;
    if (memcmp(text + sealed, key_format(SEAL_FORMAT, crc32c(0, text, sealed)).text, SEAL_SIZE) != 0)
        return fail(error, S3CKPT_DAMAGED, "its checksum does not match");
    /* The checksum matched, so this is not damage. Jansson reports some lack of memory as bad syntax. */
    json_error_t problem;
    json_auto_t *record = json_loadb(text, size, JSON_REJECT_DUPLICATES, &problem);
    if (!record)
        return fail(error, S3CKPT_IO_ERROR, "it has a good checksum but cannot be parsed: %s", problem.text);
    TRY(check_version(record, manifest, error));
    TRY(read_fields(record, manifest, error));
    s3ckpt_status status = read_policy(record, manifest, error);
    if (!status && manifest_is_incremental(manifest))
        status = read_needs(json_object_get(record, "needs"), manifest, error);
    if (status)
        manifest_free(manifest);
    return status;
}

void manifest_free(struct manifest *manifest)
{
    free(manifest->metadata);
    free((void *)manifest->policy);
    free(manifest->needs.items);
    free(manifest->public_needs);
    manifest->metadata = NULL;
    manifest->policy = NULL;
    manifest->needs = (need_list){0};
    manifest->public_needs = NULL;
}

bool manifest_is_incremental(const struct manifest *manifest)
{
    return manifest->features & FEATURE_BIT(FEATURE_INCREMENTAL);
}

struct need manifest_as_need(const struct manifest *manifest)
{
    const need_list *needs = &manifest->needs;
    struct need need = needs->count ? needs->items[needs->count - 1] : (struct need){0};
    memcpy(need.name, manifest->name, NAME_SIZE);
    memcpy(need.save, manifest->id.save, SAVE_ID_SIZE);
    need.stored_bytes = manifest->stored_bytes;
    need.chain_saves++;
    need.chain_bytes += manifest->stored_bytes;
    return need;
}

s3ckpt_info manifest_info(const struct manifest *manifest)
{
    return (s3ckpt_info){
        .name = manifest->name,
        .name_template = manifest->name_template,
        .save_id = manifest->id.save,
        .step = manifest->step,
        .timeline = manifest->id.timeline,
        .committed_ms = manifest->committed_ms,
        .world_size = manifest->world_size,
        .bytes = manifest->bytes,
        .stored_bytes = manifest->stored_bytes,
        .metadata = manifest->metadata ? manifest->metadata : "{}",
        .upload_seconds = manifest->upload_seconds,
        .needs = manifest->public_needs,
        .need_count = manifest->needs.count,
        .policy = manifest->policy,
    };
}
