/* A manifest without its closing checksum, which is added here; also user metadata, and a number's JSON. */
#include <inttypes.h>

#include "codec/crc32c.h"
#include "format/manifest.h"
#include "fuzz.h"
#include "state/scalar.h"

#define SEAL_SIZE 27

static void seed_manifest(const struct manifest *manifest)
{
    struct buffer text = {0};
    REQUIRE(manifest_write(manifest, &text, NULL) == S3CKPT_OK);
    fuzz_seed(text.data, text.size - SEAL_SIZE);
    buffer_free(&text);
}

void fuzz_seeds(void)
{
    struct manifest manifest = {.name = "final", .step = -1, .world_size = 1, .catalog.size = 100};
    save_id_make("0123456789abcdef0123456789abcdef", 1, "s3://bucket", "final", manifest.id.save);
    seed_manifest(&manifest);
    strcpy(manifest.name, "run-1000steps");
    strcpy(manifest.name_template, "run-{step}steps");
    manifest.step = 1000;
    manifest.features = FEATURE_BIT(FEATURE_COUNT) - 1;
    manifest.id.timeline = manifest.id.generation = 2;
    manifest.metadata = "{\"loss\": 2.5e-3, \"tags\": [\"a\\u00e9\", null, true, {\"b\": [[1]]}]}";
    seed_manifest(&manifest);
    struct need needs[] = {{"run-5steps", "", 100, 1, 100}, {"run-70steps", "", 3, 2, 103}};
    for (size_t i = 0; i < COUNT_OF(needs); i++)
        memcpy(needs[i].save, manifest.id.save, SAVE_ID_SIZE);
    manifest.needs = (need_list){needs, COUNT_OF(needs), 0};
    seed_manifest(&manifest);
    fuzz_seed_text(manifest.metadata);
    fuzz_seed_text("{\"format\": 1, \"requires\": [\"feature\"]");
    fuzz_seed_text("{\"$float\": \"-inf\"}");
    fuzz_seed_text("-9223372036854775808");
}

static void check_rewrite(const struct manifest *manifest)
{
    struct buffer text = {0};
    struct manifest again;
    REQUIRE(manifest_write(manifest, &text, NULL) == S3CKPT_OK);
    REQUIRE(manifest_parse(text.data, text.size, &again, NULL) == S3CKPT_OK);
    REQUIRE(!strcmp(again.name, manifest->name) && !strcmp(again.metadata, manifest->metadata));
    REQUIRE(!commit_id_compare(&again.id, &manifest->id) && again.step == manifest->step);
    REQUIRE(again.features == manifest->features && again.needs.count == manifest->needs.count);
    FOR_EACH (const struct need, need, again.needs)
        REQUIRE(name_check(need->name, NULL) == S3CKPT_OK && strcmp(need->name, again.name) != 0);
    manifest_free(&again);
    buffer_free(&text);
}

void fuzz_one(const char *data, size_t size, const char *text)
{
    s3ckpt_error error;
    struct manifest manifest;
    struct buffer sealed = {0};
    buffer_append(&sealed, data, size);
    buffer_print(&sealed, ",\n  \"crc32c\": \"%08" PRIx32 "\"\n}\n", crc32c(0, data, size));
    if (manifest_parse(sealed.data, sealed.size, &manifest, &error) == S3CKPT_OK) {
        REQUIRE(manifest.world_size > 0 && manifest.catalog.size > 0);
        REQUIRE(strlen(manifest_info(&manifest).save_id) == SAVE_ID_SIZE - 1);
        check_rewrite(&manifest);
    }
    manifest_free(&manifest);
    buffer_free(&sealed);

    manifest_parse(data, size, &manifest, &error);
    manifest_free(&manifest);
    metadata_check(text, &error);
    scalar_read(SCALAR_INT, data, size, &(int64_t){0});
    scalar_read(SCALAR_DOUBLE, data, size, &(double){0});
}
